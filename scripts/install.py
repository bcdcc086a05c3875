"""Installs rabbet into the environment of the Python that runs this, with a llama.cpp that suits the machine."""

import argparse
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main():
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("rabbet needs Python 3.11 or newer")
    sys.path.insert(0, str(ROOT / "src"))
    from rabbet._core.errors import RabbetError
    from rabbet._install import builds, environment, installer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", choices=builds.CHOICES, help="of llama.cpp; without this, one that is there stays")
    parser.add_argument("arguments", nargs="*", help="after --, what `pip install` gets in place of this checkout")
    options = parser.parse_args()
    try:
        installer.ensure(options.build)
        environment.log(f"Installing rabbet into {sys.prefix}.")
        environment.install("Installing rabbet", *(options.arguments or [str(ROOT)]))
    except (RabbetError, OSError) as error:
        sys.exit(f"rabbet: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
