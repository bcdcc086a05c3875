// Reads JSON as it arrives, each character once.
const STRING_PIECE = /[^"\\]+|\\u[\da-fA-F]{4}|\\["\\/bfnrt]/y;
const HALF_AN_ESCAPE = /^\\(u[\da-fA-F]{0,3})?$/;
const WORD = /[\w.+-]+/y;
const LITERAL = /^(true|false|null|-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?)$/;
export class JsonScanner {
    maxDepth;
    #expects = "value";
    #closers = []; // of the objects and arrays that are open
    #inString = false;
    #held = ""; // an unfinished key or literal, or the first half of a surrogate pair
    #unread = ""; // half an escape, or everything from where the text stopped being JSON
    #tokens = [];
    /** It stops at a value that nests deeper than `maxDepth`, as it does at text that is not JSON. */
    constructor(maxDepth = 256) {
        this.maxDepth = maxDepth;
    }
    /** The text that no token has stood for. */
    get rest() {
        return this.#held + this.#unread;
    }
    feed(piece) {
        const text = this.#unread + piece;
        let at = 0;
        for (let length; this.#expects !== "nothing" && at < text.length && (length = this.#read(text, at));)
            at += length;
        this.#unread = at ? text.slice(at) : text;
        return this.#tokens.splice(0);
    }
    /** Only the end of the text shows that a bare number is over. */
    end() {
        if (this.#held && !this.#inString && !this.#closers.length)
            this.#endLiteral();
        return this.#tokens.splice(0);
    }
    /** Gives how many characters it took. */
    #read(text, at) {
        if (this.#inString)
            return this.#readString(text, at);
        const word = this.#expects === "value" ? matchAt(WORD, text, at) : "";
        this.#held += word;
        if (word)
            return word.length;
        if ((!this.#held || this.#endLiteral()) && this.#readMark(text[at]))
            return 1;
        this.#expects = "nothing";
        return 0;
    }
    #readMark(mark) {
        const [expects, closer] = [this.#expects, this.#closers.at(-1)];
        if (mark === '"' && (expects === "value" || expects === "key")) {
            this.#inString = true;
            if (expects === "value")
                this.#tokens.push({ type: "string" });
        }
        else if ("{[".includes(mark) && expects === "value" && this.#closers.length < this.maxDepth) {
            this.#tokens.push({ type: mark === "{" ? "object" : "array" });
            this.#closers.push(mark === "{" ? "}" : "]");
            this.#expects = mark === "{" ? "key" : "value";
        }
        else if (mark === closer) {
            this.#closers.pop();
            this.#endValue({ type: "close" });
        }
        else if (mark === ":" && expects === "colon")
            this.#expects = "value";
        else if (mark === "," && expects === "comma" && closer)
            this.#expects = closer === "}" ? "key" : "value";
        else
            return " \t\r\n".includes(mark);
        return true;
    }
    #readString(text, at) {
        if (text[at] === '"') {
            this.#endString();
            return 1;
        }
        const piece = matchAt(STRING_PIECE, text, at);
        if (!piece && !HALF_AN_ESCAPE.test(text.slice(at, at + 6)))
            this.#expects = "nothing";
        this.#held += piece.startsWith("\\") ? JSON.parse(`"${piece}"`) : piece;
        if (this.#expects === "value")
            this.#release(/[\ud800-\udbff]$/.test(this.#held) ? 1 : 0);
        return piece.length;
    }
    #endString() {
        this.#inString = false;
        if (this.#expects === "key") {
            this.#tokens.push({ type: "key", text: this.#held });
            [this.#held, this.#expects] = ["", "colon"];
        }
        else {
            this.#release(0);
            this.#endValue({ type: "close" });
        }
    }
    #release(keep) {
        const text = this.#held.slice(0, this.#held.length - keep);
        if (text)
            this.#tokens.push({ type: "text", text });
        this.#held = this.#held.slice(text.length);
    }
    #endLiteral() {
        if (!LITERAL.test(this.#held))
            return false;
        this.#endValue({ type: "literal", text: this.#held });
        this.#held = "";
        return true;
    }
    #endValue(token) {
        this.#tokens.push(token);
        this.#expects = "comma";
    }
}
/** The value so far. Each one is new, but shares its finished parts with those before it. */
export class PartialParser {
    #scanner = new JsonScanner();
    #open = [{ type: "array", items: [] }]; // the first one holds the whole value
    /** Gives whether the value has grown. */
    feed(piece) {
        const tokens = this.#scanner.feed(piece);
        for (const token of tokens)
            this.#take(token);
        return tokens.some(({ type }) => type !== "key" && type !== "close");
    }
    get value() {
        return this.#open.reduceRight((last, open) => copy(open, last), undefined)[0];
    }
    #take(token) {
        const open = this.#open.at(-1);
        if (token.type === "object")
            this.#open.push({ type: "object", entries: [], key: "" });
        else if (token.type === "array")
            this.#open.push({ type: "array", items: [] });
        else if (token.type === "string")
            this.#open.push({ type: "string", text: "" });
        else if (token.type === "close")
            this.#add(copy(this.#open.pop()));
        else if (token.type === "literal")
            this.#add(JSON.parse(token.text));
        else if (token.type === "key" && open.type === "object")
            open.key = token.text;
        else if (token.type === "text" && open.type === "string")
            open.text += token.text;
    }
    #add(value) {
        const open = this.#open.at(-1);
        if (open.type === "array")
            open.items.push(value);
        if (open.type === "object")
            open.entries.push([open.key, value]);
    }
}
/** `last` is the part that is still being written, if there is one. */
function copy(open, last) {
    if (open.type === "string")
        return open.text;
    if (open.type === "array")
        return open.items.concat(last === undefined ? [] : [last]);
    return Object.fromEntries(open.entries.concat(last === undefined ? [] : [[open.key, last]]));
}
function matchAt(pattern, text, at) {
    pattern.lastIndex = at;
    return pattern.exec(text)?.[0] ?? "";
}
