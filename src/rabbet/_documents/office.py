"""Word and Excel files are zip archives of XML. They are unpacked here, within limits, before a library sees them."""

import io
import re
from contextlib import suppress
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

from rabbet._documents.document import Unreadable

ZIP, OLE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"
MAX_UNPACKED = 256 << 20
MAX_MEMBERS = 10_000
MAX_RATIO = 200  # real files have 5 to 50
_SMALL = 4 << 20  # unpacked, and so harmless at any ratio
_ENCRYPTED = "EncryptedPackage".encode("utf-16-le")  # the name of a stream
_NO_TEXT = re.compile(r"(^|/)(media|embeddings|fonts)/|\.x?html?$")


def unpack(data: bytes) -> io.BytesIO:
    """The same archive without compression, and with its pictures emptied."""
    if data.startswith(OLE):
        if _ENCRYPTED in data:
            raise Unreadable("it is encrypted: save a copy without the password")
        raise Unreadable("it is in an old format, such as .doc or .xls: save it as .docx or .xlsx")
    with ZipFile(io.BytesIO(data)) as packed, ZipFile(package := io.BytesIO(), "w") as unpacked:
        if len(packed.infolist()) > MAX_MEMBERS:
            raise Unreadable(f"it is an archive of more than {MAX_MEMBERS:,} files")
        members = {member.filename: member for member in packed.infolist()}
        sizes = {name: 0 if _NO_TEXT.search(name) else member.file_size for name, member in members.items()}
        if (size := sum(sizes.values())) > min(MAX_UNPACKED, max(_SMALL, MAX_RATIO * len(data))):
            limit = f"{MAX_UNPACKED >> 20} MiB, or {MAX_RATIO} times its size"
            raise Unreadable(f"it unpacks to {size >> 20:,} MiB, and the limit is {limit}")
        for name, member in members.items():
            if member.flag_bits & 1 or member.compress_type not in (ZIP_STORED, ZIP_DEFLATED):
                raise Unreadable("it is an archive that is encrypted, or packed as no office program would")
            with packed.open(member) as file:
                content = file.read(sizes[name])  # without a count, all is inflated, whatever size was declared
            if _has_doctype(content):
                raise Unreadable("its XML has a DOCTYPE, which no office program writes")
            unpacked.writestr(name, content)
    return package


def _has_doctype(content: bytes) -> bool:
    """It could declare entities. Only a parser finds it in any encoding, and a part may have any name."""
    from lxml import etree

    with suppress(etree.XMLSyntaxError):  # not every part is XML
        for _, root in etree.iterparse(io.BytesIO(content), events=["start"], resolve_entities=False):
            return bool(root.getroottree().docinfo.doctype)
    return False
