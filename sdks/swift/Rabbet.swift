// A client for `rabbet serve`, with Foundation alone.
//     let contact: Contact = try await Rabbet().value("Ada Moreau, 36, has just moved to Lyon.")
import Foundation
#if canImport(FoundationNetworking)
import FoundationNetworking
#endif

/// Safe to share. `timeout` is the longest that the server may stay silent.
public struct Rabbet: Sendable {
    private let url: URL
    private let apiKey: String?
    private let model: String?
    private let timeout: TimeInterval
    private let configuration: URLSessionConfiguration

    public init(
        baseURL: URL = URL(string: "http://127.0.0.1:8000/v1")!, apiKey: String? = nil, model: String? = nil,
        timeout: TimeInterval = 600, configuration: URLSessionConfiguration = .ephemeral
    ) {
        url = baseURL.appendingPathComponent("chat/completions")
        (self.apiKey, self.model, self.timeout, self.configuration) = (apiKey, model, timeout, configuration)
    }

    /// The answer as a `T`. Its schema is derived, unless you give one as JSON text. Throw from `check` to refuse it.
    public func value<T: Decodable & Sendable>(
        _ prompt: some RabbetPrompt, as type: T.Type = T.self, schema: String? = nil, options: Options = Options(),
        check: @escaping @Sendable (T) throws -> Void = { _ in }
    ) async throws -> T {
        try await send(prompt, as: type, schema: schema, options: options, check: check).value
    }

    /// The whole reply, in plain text.
    public func send(_ prompt: some RabbetPrompt, options: Options = Options()) async throws -> Reply<String> {
        try await turn(prompt.rabbetMessages, nil, options, read: { $0 }, emit: { _ in })
    }

    /// The whole reply, with a value.
    public func send<T: Decodable & Sendable>(
        _ prompt: some RabbetPrompt, as type: T.Type, schema: String? = nil, options: Options = Options(),
        check: @escaping @Sendable (T) throws -> Void = { _ in }
    ) async throws -> Reply<T> {
        try await turn(prompt.rabbetMessages, schema ?? Self.schema(of: type), options, read: reader(check)) { _ in }
    }

    /// The reply's events, of which the last is `done`. To stop the model, drop the stream or cancel its task.
    public func stream(_ prompt: some RabbetPrompt, options: Options = Options()) -> Events<String> {
        let messages = prompt.rabbetMessages
        return events { try await turn(messages, nil, options, read: { $0 }, emit: $0) }
    }

    public func stream<T: Decodable & Sendable>(
        _ prompt: some RabbetPrompt, as type: T.Type, schema: String? = nil, options: Options = Options(),
        check: @escaping @Sendable (T) throws -> Void = { _ in }
    ) -> Events<T> {
        let messages = prompt.rabbetMessages
        return events {
            try await turn(messages, schema ?? Self.schema(of: T.self), options, read: reader(check), emit: $0)
        }
    }

    /// The JSON Schema of a type, as text.
    public static func schema(of type: (some Decodable).Type) throws -> String {
        let writer = SchemaWriter()
        let schema = try writer.describe(type)
        return object(schema + (writer.definitions.isEmpty ? [] : [("$defs", object(writer.definitions))]))
    }
}

// MARK: What you send

/// A string, or an array of messages.
public protocol RabbetPrompt {
    var rabbetMessages: [Rabbet.Message] { get }
}

extension String: RabbetPrompt {
    public var rabbetMessages: [Rabbet.Message] { [.user(self)] }
}

extension Array: RabbetPrompt where Element == Rabbet.Message {
    public var rabbetMessages: [Rabbet.Message] { self }
}

extension Rabbet {
    /// What is nil is left to the server. `extra` takes any other field of the request, such as `top_p`.
    public struct Options: Sendable {
        public var system: String?
        public var model: String?
        public var tools: [Tool]
        public var toolChoice: ToolChoice?
        public var channels: [Channel]
        public var fallback: Fallback
        public var maxRetries: Int
        public var useGrammar: Bool?
        public var maxTokens: Int?
        public var temperature: Double?
        public var seed: Int?
        public var stop: [String]
        public var extra: [String: JSON]

        public init(
            system: String? = nil, model: String? = nil, tools: [Tool] = [], toolChoice: ToolChoice? = nil,
            channels: [Channel] = [], fallback: Fallback = .retry, maxRetries: Int = 3, useGrammar: Bool? = nil,
            maxTokens: Int? = nil, temperature: Double? = nil, seed: Int? = nil, stop: [String] = [],
            extra: [String: JSON] = [:]
        ) {
            (self.system, self.model, self.tools, self.toolChoice) = (system, model, tools, toolChoice)
            (self.channels, self.fallback, self.maxRetries) = (channels, fallback, maxRetries)
            (self.useGrammar, self.maxTokens, self.temperature) = (useGrammar, maxTokens, temperature)
            (self.seed, self.stop, self.extra) = (seed, stop, extra)
        }
    }

    /// What follows invalid output: another attempt, one without a grammar, or the reply as it is.
    public enum Fallback: String, Sendable {
        case retry, promptOnly = "prompt_only", raw
    }

    public struct Message: Codable, Equatable, Sendable {
        public var role: String
        public var text: String
        /// Each is a data URL.
        public var images: [String] = []
        public var channels: [String: String] = [:]
        public var toolCalls: [ToolCall] = []
        public var toolCallID: String?

        public static func system(_ text: String) -> Self { Self(role: "system", text: text) }
        public static func user(_ text: String, images: [String] = []) -> Self {
            Self(role: "user", text: text, images: images)
        }
        public static func assistant(_ text: String) -> Self { Self(role: "assistant", text: text) }
        public static func toolResult(_ call: ToolCall, _ text: String) -> Self {
            Self(role: "tool", text: text, toolCallID: call.id)
        }
    }

    /// A part of the reply that the model writes between two delimiters. Later prompts show it only if `inPrompt`.
    public struct Channel: Sendable {
        fileprivate let json: JSON

        public init(_ name: String, opener: String, closer: String, inPrompt: Bool = false) {
            json = [
                "name": .string(name), "opener": .string(opener), "closer": .string(closer),
                "in_prompt": .bool(inPrompt),
            ]
        }
    }

    public struct Tool: Sendable {
        public let name: String
        public let description: String
        /// A JSON Schema, as text.
        public let parameters: String

        public init(_ name: String, description: String, parameters: String) {
            (self.name, self.description, self.parameters) = (name, description, parameters)
        }

        public init(_ name: String, description: String, parameters: (some Decodable).Type) throws {
            self.init(name, description: description, parameters: try Rabbet.schema(of: parameters))
        }
    }

    public enum ToolChoice: Sendable {
        case auto, required, named(String)
        /// The server's `none`, which in Swift would be read as nil.
        case never
    }
}

// MARK: What you get

extension Rabbet {
    public typealias Events<Value: Sendable> = AsyncThrowingStream<Event<Value>, Error>

    public enum Event<Value: Sendable>: Sendable {
        case text(String)
        /// Reasoning is the channel named `reasoning`.
        case channel(name: String, text: String)
        case partial(Partial)
        case toolCall(ToolCall)
        /// An attempt failed. All events before this one are void.
        case retry(attempt: Int, reason: String)
        case done(Reply<Value>)
    }

    public struct Partial: Sendable {
        fileprivate let text: @Sendable () -> [UInt8]

        /// The whole value so far, not validated. It is parsed each time that you read it.
        public var value: JSON { JSON(parsing: text()) ?? .null }
    }

    public struct Reply<Value: Sendable>: Sendable {
        /// For the history.
        public let message: Message
        public let finishReason: String
        public let usage: Usage
        /// Why the reply is invalid, under the fallback `raw`.
        public let problem: String?
        /// The server's other fields, such as `overruled`, `closed` and `sources`.
        public let extra: [String: JSON]
        fileprivate let result: Result<Value, RabbetError>

        public var text: String { message.text }
        public var channels: [String: String] { message.channels }
        public var toolCalls: [ToolCall] { message.toolCalls }

        /// Throws `invalidOutput` if the reply has a problem, was cut off, or is a tool call.
        public var value: Value { get throws { try result.get() } }
    }

    public struct ToolCall: Codable, Equatable, Sendable {
        public let id: String
        public let name: String
        /// A JSON object, as the model wrote it.
        public let arguments: String

        /// The arguments as a `T`. Throws `invalidOutput` if they do not fit.
        public func decode<T: Decodable>(_ type: T.Type = T.self) throws -> T {
            try judged(arguments, by: reader { (_: T) in }).get()
        }
    }

    /// Of all attempts together.
    public struct Usage: Equatable, Sendable {
        public var promptTokens = 0
        public var completionTokens = 0
    }
}

public enum RabbetError: Error, Equatable, LocalizedError {
    case schemaError(String, path: String?)
    case contextOverflow(String)
    case invalidOutput(String, text: String)
    case unauthorized(String)
    case modelNotFound(String)
    case busy(String, retryAfter: TimeInterval?)
    case serverError(String)
    case invalidRequest(String, field: String?)
    case connectionFailed(String)

    public var errorDescription: String? {
        switch self {
        case .schemaError(let message, _), .contextOverflow(let message), .invalidOutput(let message, _),
            .unauthorized(let message), .modelNotFound(let message), .busy(let message, _), .serverError(let message),
            .invalidRequest(let message, _), .connectionFailed(let message):
            message
        }
    }
}

// MARK: Plain JSON

extension Rabbet {
    public enum JSON: Codable, Equatable, Sendable, CustomStringConvertible {
        case null, bool(Bool), int(Int), double(Double), string(String), array([JSON]), object([String: JSON])

        public subscript(key: String) -> JSON? { object?[key] }
        public var string: String? { if case .string(let value) = self { value } else { nil } }
        public var bool: Bool? { if case .bool(let value) = self { value } else { nil } }
        public var int: Int? { if case .int(let value) = self { value } else { nil } }
        public var double: Double? { if case .double(let value) = self { value } else { int.map(Double.init) } }
        public var array: [JSON]? { if case .array(let value) = self { value } else { nil } }
        public var object: [String: JSON]? { if case .object(let value) = self { value } else { nil } }
        public var description: String { (try? encoded(self)) ?? "(not JSON)" }

        /// For a partial value, give a type whose properties are all optional.
        public func decode<T: Decodable>(_ type: T.Type = T.self) throws -> T {
            try judged(encoded(self), by: reader { (_: T) in }).get()
        }

        fileprivate init?(parsing bytes: some Sequence<UInt8>) {
            guard let value = try? JSONDecoder().decode(JSON.self, from: Data(bytes)) else { return nil }
            self = value
        }

        public init(from decoder: Decoder) throws {
            let container = try decoder.singleValueContainer()
            self = if container.decodeNil() { .null }
                else if let value = try? container.decode(String.self) { .string(value) }
                else if let value = try? container.decode([String: JSON].self) { .object(value) }
                else if let value = try? container.decode([JSON].self) { .array(value) }
                else if let value = try? container.decode(Bool.self) { .bool(value) }
                else if let value = try? container.decode(Int.self) { .int(value) }
                else { .double(try container.decode(Double.self)) }
        }

        public func encode(to encoder: Encoder) throws {
            var container = encoder.singleValueContainer()
            switch self {
            case .null: try container.encodeNil()
            case .bool(let value): try container.encode(value)
            case .int(let value): try container.encode(value)
            case .double(let value): try container.encode(value)
            case .string(let value): try container.encode(value)
            case .array(let value): try container.encode(value)
            case .object(let value): try container.encode(value)
            }
        }
    }
}

extension Rabbet.JSON: ExpressibleByBooleanLiteral, ExpressibleByIntegerLiteral, ExpressibleByFloatLiteral,
    ExpressibleByStringLiteral, ExpressibleByArrayLiteral, ExpressibleByDictionaryLiteral
{
    public init(booleanLiteral value: Bool) { self = .bool(value) }
    public init(integerLiteral value: Int) { self = .int(value) }
    public init(floatLiteral value: Double) { self = .double(value) }
    public init(stringLiteral value: String) { self = .string(value) }
    public init(arrayLiteral items: Self...) { self = .array(items) }
    public init(dictionaryLiteral fields: (String, Self)...) { self = .object(Dictionary(fields) { $1 }) }
}

/// Keys, each with a JSON text. `JSONEncoder` would shuffle a schema's properties, which models write in order.
private typealias Fields = [(String, String?)]

private func object(_ fields: Fields) -> String {
    "{" + fields.compactMap { key, value in value.map { "\(quoted(key)):\($0)" } }.joined(separator: ",") + "}"
}

private func list(_ items: [String]) -> String? { items.isEmpty ? nil : "[\(items.joined(separator: ","))]" }

private func quoted(_ text: String) -> String { Rabbet.JSON.string(text).description }

private func encoded(_ value: some Encodable) throws -> String {
    let encoder = JSONEncoder()
    encoder.outputFormatting = [.sortedKeys, .withoutEscapingSlashes]
    return String(decoding: try encoder.encode(value), as: UTF8.self)
}

// MARK: A turn

extension Rabbet {
    private func events<T>(_ run: @escaping @Sendable ((Event<T>) -> Void) async throws -> Reply<T>) -> Events<T> {
        let (stream, output) = Events<T>.makeStream()
        let task = Task {
            do {
                output.yield(.done(try await run { output.yield($0) }))
                output.finish()
            } catch {
                output.finish(throwing: error)
            }
        }
        output.onTermination = { _ in
            task.cancel()
            output.finish(throwing: CancellationError()) // Or a cancelled loop would end as if the reply were whole.
        }
        return stream
    }

    private func turn<T>(
        _ messages: [Message], _ schema: String?, _ options: Options,
        read: (String) throws -> T, emit: (Event<T>) -> Void
    ) async throws -> Reply<T> {
        var history = (options.system.map { [Message.system($0)] } ?? []) + messages
        var retries = 0
        var usage = Usage()
        while true {
            var attempt = Attempt(scansJSON: schema != nil)
            try await post(body(history, schema, options, options.maxRetries - retries)) { chunk in
                usage.promptTokens += chunk["usage"]?["prompt_tokens"]?.int ?? 0
                usage.completionTokens += chunk["usage"]?["completion_tokens"]?.int ?? 0
                guard let choice = chunk["choices"]?.array?.first else { return }
                guard let retry = choice["retry"], retry != .null else { return attempt.add(choice, emit) }
                attempt = Attempt(scansJSON: schema != nil)
                retries += 1
                emit(.retry(attempt: retries, reason: retry["reason"]?.string ?? ""))
            }
            let reply = try attempt.finish(usage, read)
            guard let problem = reply.problem, options.fallback != .raw else {
                reply.toolCalls.forEach { emit(.toolCall($0)) }
                return reply
            }
            guard options.fallback == .retry, retries < options.maxRetries else {
                throw RabbetError.invalidOutput(problem, text: reply.text)
            }
            retries += 1
            emit(.retry(attempt: retries, reason: problem))
            let refusal = "That was refused, because \(problem). Answer again, with the corrected answer alone."
            history += [reply.message, .user(refusal)]
        }
    }

    private func body(_ messages: [Message], _ schema: String?, _ options: Options, _ retries: Int) throws -> String {
        if schema != nil && messages.last?.role == "assistant" {  // Only the value's end would come.
            let message = "under a schema, the last message cannot be the assistant's"
            throw RabbetError.invalidRequest(message, field: "messages")
        }
        let format = try schema.map { object([("name", quoted("value")), ("schema", try checked($0))]) }
        var fields: Fields = [
            ("model", (options.model ?? model).map(quoted)),
            ("messages", list(messages.map(write)) ?? "[]"),
            ("response_format", format.map { object([("type", quoted("json_schema")), ("json_schema", $0)]) }),
            ("tools", list(try options.tools.map(write))),
            ("tool_choice", options.toolChoice.map(write)),
            ("channels", list(options.channels.map(\.json.description))),
            ("fallback", quoted(options.fallback.rawValue)),
            ("max_retries", "\(retries)"),
            ("use_grammar", options.useGrammar?.description),
            ("max_tokens", options.maxTokens?.description),
            ("temperature", try options.temperature.map(encoded)),
            ("seed", options.seed?.description),
            ("stop", list(options.stop.map(quoted))),
            ("n", "1"),
            ("stream", "true"),
            ("stream_options", #"{"include_usage":true,"include_retries":true}"#),
        ]
        for (name, value) in options.extra {
            if fields.contains(where: { $0.0 == name && $0.1 != nil }) {
                throw RabbetError.invalidRequest("\(name) cannot be in extra, since the client sets it", field: name)
            }
            fields.append((name, try encoded(value)))
        }
        return object(fields)
    }

    private func write(_ message: Message) -> String {
        let images = message.images.map { #"{"type":"image_url","image_url":{"url":\#(quoted($0))}}"# }
        let text = #"{"type":"text","text":\#(quoted(message.text))}"#
        let channels: Fields = message.channels.filter { $0.key != "reasoning" }.map { ($0.key, quoted($0.value)) }
        let calls = message.toolCalls.map { function($0.name, [("arguments", quoted($0.arguments))], id: $0.id) }
        return object([
            ("role", quoted(message.role)),
            ("content", images.isEmpty ? quoted(message.text) : list(images + [text])),
            ("reasoning_content", message.channels["reasoning"].map(quoted)),
            ("channels", channels.isEmpty ? nil : object(channels)),
            ("tool_calls", list(calls)),
            ("tool_call_id", message.toolCallID.map(quoted)),
        ])
    }

    private func write(_ tool: Tool) throws -> String {
        function(tool.name, [("description", quoted(tool.description)), ("parameters", try checked(tool.parameters))])
    }

    private func write(_ choice: ToolChoice) -> String {
        switch choice {
        case .auto: quoted("auto")
        case .never: quoted("none")
        case .required: quoted("required")
        case .named(let name): function(name, [])
        }
    }

    private func function(_ name: String, _ fields: Fields, id: String? = nil) -> String {
        let function = object([("name", quoted(name))] + fields)
        return object([("id", id.map(quoted)), ("type", quoted("function")), ("function", function)])
    }

    /// A schema goes into the request as it is, so it must be one whole value.
    private func checked(_ schema: String) throws -> String {
        if JSON(parsing: schema.utf8) == nil { throw RabbetError.schemaError("the schema is not JSON", path: nil) }
        return schema
    }
}

/// Turns one attempt's deltas into events, and then into a reply.
private struct Attempt {
    private var message = Rabbet.Message.assistant("")
    private var calls: [Int: (id: String, name: String, arguments: String)] = [:]
    private var scanner: PartialScanner?
    private var ending: [String: Rabbet.JSON] = [:]

    init(scansJSON: Bool) { scanner = scansJSON ? PartialScanner() : nil }

    mutating func add<T>(_ choice: Rabbet.JSON, _ emit: (Rabbet.Event<T>) -> Void) {
        if choice["finish_reason"]?.string != nil { ending = choice.object ?? [:] }
        guard let delta = choice["delta"] else { return }
        var channels = delta["channels"]?.object ?? [:]
        channels["reasoning"] = delta["reasoning_content"]
        for case (let name, .string(let piece)) in channels where !piece.isEmpty {
            message.channels[name, default: ""] += piece
            emit(.channel(name: name, text: piece))
        }
        if let piece = delta["content"]?.string, !piece.isEmpty {
            message.text += piece
            emit(.text(piece))
            if let partial = scanner?.feed(piece) { emit(.partial(partial)) }
        }
        for piece in delta["tool_calls"]?.array ?? [] {
            let new = (id: piece["id"]?.string ?? "", name: piece["function"]?["name"]?.string ?? "", arguments: "")
            calls[piece["index"]?.int ?? 0, default: new].arguments += piece["function"]?["arguments"]?.string ?? ""
        }
    }

    func finish<T>(_ usage: Rabbet.Usage, _ read: (String) throws -> T) throws -> Rabbet.Reply<T> {
        guard let reason = ending["finish_reason"]?.string else {
            throw RabbetError.serverError("the reply has no finish reason")
        }
        var message = message
        message.toolCalls = calls.sorted { $0.key < $1.key }
            .map { Rabbet.ToolCall(id: $0.value.id, name: $0.value.name, arguments: $0.value.arguments) }
            .filter { Rabbet.JSON(parsing: $0.arguments.utf8)?.object != nil }
        var problem = ending["problem"]?.string
        let isCutOff = reason == "length" && ending["closed"] == nil
        let noValue = isCutOff ? "the reply ran out of tokens" : calls.isEmpty ? nil : "the reply is a tool call"
        let result: Result<T, RabbetError>
        if let cause = problem ?? noValue {
            result = .failure(.invalidOutput(cause, text: message.text))
        } else {
            result = judged(message.text, by: read)
            if case .failure(let error) = result { problem = error.errorDescription }
        }
        let extra = ending.filter { !["index", "delta", "logprobs", "finish_reason"].contains($0.key) }
        return .init(
            message: message, finishReason: reason, usage: usage, problem: problem, extra: extra, result: result
        )
    }
}

// MARK: HTTP

extension Rabbet {
    private func post(_ body: String, onChunk: (JSON) -> Void) async throws {
        guard (apiKey ?? "").utf8.allSatisfy({ (32...126).contains($0) }) else {
            throw RabbetError.unauthorized("the API key must be printable ASCII")
        }
        var request = URLRequest(url: url)
        request.timeoutInterval = timeout
        request.httpMethod = "POST"
        request.httpBody = Data(body.utf8)
        request.setValue("application/json", forHTTPHeaderField: "Content-Type")
        if let apiKey { request.setValue("Bearer \(apiKey)", forHTTPHeaderField: "Authorization") }
        try Task.checkCancellation()
        let (pieces, output) = AsyncThrowingStream.makeStream(of: Data.self)
        // A session for each request, since on Linux a task's own delegate is never called.
        let session = URLSession(configuration: configuration, delegate: Receiver(output), delegateQueue: nil)
        defer { session.invalidateAndCancel() }
        let task = session.dataTask(with: request)
        task.resume()

        var events = EventReader()
        var refusal = Data()
        var response: HTTPURLResponse? { task.response as? HTTPURLResponse }
        var isStream: Bool { response?.statusCode == 200 && response?.mimeType == "text/event-stream" }
        for try await piece in pieces {
            guard isStream else {
                refusal += piece
                continue
            }
            for data in events.feed(piece) {
                if data.elementsEqual("[DONE]".utf8) { return }
                guard let chunk = JSON(parsing: data) else {
                    throw RabbetError.serverError("the server's event is not JSON")
                }
                if let error = chunk["error"] { throw failure(error, response) }
                onChunk(chunk)
            }
        }
        try Task.checkCancellation()
        if isStream { throw RabbetError.connectionFailed("the stream ended before the reply did") }
        throw failure(JSON(parsing: refusal)?["error"], response)
    }

    private func failure(_ error: JSON?, _ response: HTTPURLResponse?) -> RabbetError {
        let status = response?.statusCode ?? 0
        let message = error?["message"]?.string
            ?? "the server answered with the status \(status), and not as rabbet does"
        switch (error?["code"]?.string, status, error?["type"]?.string) {
        case ("invalid_schema", _, _): return .schemaError(message, path: error?["path"]?.string)
        case ("context_length_exceeded", _, _): return .contextOverflow(message)
        case ("invalid_output", _, _): return .invalidOutput(message, text: error?["text"]?.string ?? "")
        case ("model_not_found", _, _): return .modelNotFound(message)
        case (_, 401, _), (_, 403, _): return .unauthorized(message)
        case (_, 429, _), (_, 503, _), (_, _, "rate_limit_error"):
            return .busy(message, retryAfter: response?.value(forHTTPHeaderField: "Retry-After").flatMap { Double($0) })
        case (_, 500..., _), (_, _, nil), (_, _, "server_error"): return .serverError(message)
        default: return .invalidRequest(message, field: error?["param"]?.string)
        }
    }
}

/// A response's body as it arrives. Linux has no `URLSession.bytes(for:)`.
private final class Receiver: NSObject, URLSessionDataDelegate, @unchecked Sendable {
    private let output: AsyncThrowingStream<Data, Error>.Continuation

    init(_ output: AsyncThrowingStream<Data, Error>.Continuation) { self.output = output }

    func urlSession(_ session: URLSession, dataTask: URLSessionDataTask, didReceive data: Data) { output.yield(data) }

    func urlSession(_ session: URLSession, task: URLSessionTask, didCompleteWithError error: Error?) {
        let message = error.map { "the connection failed: \($0.localizedDescription)" }
        output.finish(throwing: message.map(RabbetError.connectionFailed))
    }

    /// The prompt and the key go nowhere else.
    func urlSession(
        _ session: URLSession, task: URLSessionTask, willPerformHTTPRedirection response: HTTPURLResponse,
        newRequest request: URLRequest, completionHandler: @escaping @Sendable (URLRequest?) -> Void
    ) {
        completionHandler(nil)
    }
}

/// The data of server-sent events. It works on bytes, since a piece may end inside a character.
private struct EventReader {
    private var line: [UInt8] = []
    private var data: [UInt8] = []

    mutating func feed(_ piece: Data) -> [[UInt8]] {
        var events: [[UInt8]] = []
        for byte in piece where byte != UInt8(ascii: "\r") {
            guard byte == UInt8(ascii: "\n") else {
                line.append(byte)
                continue
            }
            if line.starts(with: "data:".utf8) { data += line.dropFirst(5).drop { $0 == UInt8(ascii: " ") } }
            if line.isEmpty && !data.isEmpty {
                events.append(data)
                data = []
            }
            line = []
        }
        return events
    }
}

// MARK: Partial values

/// Reads each byte once, to find the longest beginning of a JSON text that only lacks its closers.
private struct PartialScanner {
    private enum State { case value, firstItem, key, firstKey, colon, comma, inKey, inString, inWord, broken }

    /// Shared with the events, so that none needs a copy. They may be read on another thread.
    private final class Text: @unchecked Sendable {
        private let lock = NSLock()
        private var bytes: [UInt8] = []

        func append(_ piece: String) { lock.withLock { bytes += piece.utf8 } }
        func prefix(_ count: Int) -> [UInt8] { lock.withLock { Array(bytes[..<count]) } }
    }

    private static let word = #"^(true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?)$"#
    private static let escape =
        #"^(\\["\\/bfnrt]|\\u(?i:(?!d[89a-f])[0-9a-f]{4}|d[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}))$"#

    private let text = Text()
    private var count = 0
    private var state = State.value
    private var closers = ""
    private var pending = ""  // an unfinished escape, number or literal
    private var cut = (end: 0, suffix: "")

    mutating func feed(_ piece: String) -> Rabbet.Partial? {
        let before = cut
        text.append(piece)
        for byte in piece.utf8 {
            count += 1
            state = next(Character(Unicode.Scalar(byte)))
        }
        guard cut != before, state != .broken else { return nil }
        return Rabbet.Partial { [text, cut] in text.prefix(cut.end) + cut.suffix.utf8 }
    }

    private mutating func next(_ char: Character) -> State {
        switch (state, char) {
        case (.broken, _): return .broken
        case (.inKey, _), (.inString, _): return inString(char)
        case (.inWord, _): return inWord(char)
        case (_, " "), (_, "\t"), (_, "\r"), (_, "\n"): return state
        case (.comma, closers.first), (.firstItem, "]"), (.firstKey, "}"):
            return nest(String(closers.dropFirst()), .comma)
        case (.value, "{"), (.firstItem, "{"): return nest("}" + closers, .firstKey)
        case (.value, "["), (.firstItem, "["): return nest("]" + closers, .firstItem)
        case (.value, "\""), (.firstItem, "\""): return mark(.inString, quote: "\"")
        case (.value, _), (.firstItem, _): return inWord(char)
        case (.key, "\""), (.firstKey, "\""): return .inKey
        case (.colon, ":"): return .value
        case (.comma, ",") where !closers.isEmpty: return closers.first == "}" ? .key : .value
        default: return .broken
        }
    }

    private mutating func inWord(_ char: Character) -> State {
        guard ",]}\n\t\r ".contains(char) else {
            pending.append(char)
            return pending.utf8.count > 1000 ? .broken : .inWord
        }
        guard pendingMatches(Self.word) else { return .broken }
        (pending, cut, state) = ("", (count - 1, closers), .comma)
        return next(char)
    }

    private mutating func inString(_ char: Character) -> State {
        if !pending.isEmpty || char == "\\" {
            pending.append(char)
            guard pendingMatches(Self.escape) else { return pending.count < 12 ? state : .broken }
            pending = ""
        } else if char == "\"" {
            return state == .inKey ? .colon : mark(.comma)
        }
        return char < " " ? .broken : state == .inKey ? state : mark(state, quote: "\"")
    }

    private func pendingMatches(_ pattern: String) -> Bool {
        pending.range(of: pattern, options: .regularExpression) != nil
    }

    private mutating func nest(_ inside: String, _ then: State) -> State {
        closers = inside
        return closers.count > 255 ? .broken : mark(then)
    }

    private mutating func mark(_ then: State, quote: String = "") -> State {
        cut = (count, quote + closers)
        return then
    }
}

// MARK: Swift's types

private func reader<T: Decodable>(_ check: @escaping (T) throws -> Void) -> (String) throws -> T {
    { text in
        let decoder = JSONDecoder()
        decoder.dateDecodingStrategy = .custom { decoder in
            let container = try decoder.singleValueContainer()
            let text = try container.decode(String.self).uppercased()
            let formatter = ISO8601DateFormatter()
            if text.contains(".") { formatter.formatOptions.insert(.withFractionalSeconds) }
            if let date = formatter.date(from: text) { return date }
            throw DecodingError.dataCorruptedError(in: container, debugDescription: "it is no date with a time")
        }
        let value = try decoder.decode(T.self, from: Data(text.utf8))
        try check(value)
        return value
    }
}

private func judged<T>(_ text: String, by read: (String) throws -> T) -> Result<T, RabbetError> {
    Result { try read(text) }.mapError { .invalidOutput(reason(for: $0), text: text) }
}

/// In words that the model can act on.
private func reason(for error: Error) -> String {
    func pointer(_ keys: [CodingKey]) -> String {
        keys.map { "/\($0.intValue?.description ?? $0.stringValue)" }.joined()
    }
    switch error as? DecodingError {
    case .keyNotFound(let key, let context): return "\(pointer(context.codingPath + [key])) is missing"
    case .dataCorrupted(let context) where context.debugDescription == "The given data was not valid JSON.":
        return "a number is too large, or is not whole"  // The text is JSON. This is what 36.5 as an Int gives.
    case .typeMismatch(_, let context), .valueNotFound(_, let context), .dataCorrupted(let context):
        return (context.codingPath.isEmpty ? "" : "\(pointer(context.codingPath)): ") + context.debugDescription
    default: return (error as? LocalizedError)?.errorDescription ?? "\(error)"
    }
}

/// Learns a type's schema by decoding it from made-up values, and noting what it asks for.
private final class SchemaWriter {
    private(set) var definitions: Fields = []
    private var open: Set<ObjectIdentifier> = []
    private var recursive: [ObjectIdentifier: String] = [:]
    private var depth = 0

    func describe<T: Decodable>(_ type: T.Type) throws -> Fields {
        guard open.contains(ObjectIdentifier(type)) else { return try probe(type).schema }
        let name = recursive[ObjectIdentifier(type)] ?? "type\(recursive.count + 1)"
        recursive[ObjectIdentifier(type)] = name
        return [("$ref", quoted("#/$defs/\(name)"))]
    }

    /// Also makes a value, without which the type that holds it could not go on to its next property.
    func probe<T: Decodable>(_ type: T.Type) throws -> (schema: Fields, sample: T) {
        if let (schema, sample) = try known(type), let sample = sample as? T { return (schema, sample) }
        let (id, decoder) = (ObjectIdentifier(type), Probe(writer: self))
        let wasOpen = !open.insert(id).inserted
        depth += 1
        defer {
            depth -= 1
            if !wasOpen { open.remove(id) }
        }
        do {
            guard depth < 64 else { throw Probe.Unsupported() }  // It holds itself, and not in a container.
            let sample = try T(from: decoder)
            // An enum that took the made-up 0 would otherwise pass for any integer.
            if sample is any RawRepresentable, Mirror(reflecting: sample).displayStyle == .enum {
                throw Probe.Unsupported()
            }
            guard let schema = decoder.schema else { throw Probe.Unsupported() }
            if let name = recursive[id], !definitions.contains(where: { $0.0 == name }) {
                definitions.append((name, object(schema)))
            }
            return (schema, sample)
        } catch let error as RabbetError {
            throw error
        } catch {
            let advice = "give a schema, or if it is an enum with raw values, make it CaseIterable"
            throw RabbetError.schemaError("no schema can be derived from \(type): \(advice)", path: nil)
        }
    }

    private func known(_ type: Any.Type) throws -> (Fields, Any)? {
        func typed(_ name: String, format: String? = nil) -> Fields {
            [("type", quoted(name)), ("format", format.map(quoted))]
        }
        switch type {
        case let container as any Container.Type: return (try container.schema(self), container.empty)
        case is String.Type: return (typed("string"), "")
        case is Bool.Type: return (typed("boolean"), false)
        case let integer as any FixedWidthInteger.Type:
            return (typed("integer") + [("minimum", integer.isSigned ? nil : "0")], integer.zero)
        case let number as any BinaryFloatingPoint.Type: return (typed("number"), number.zero)
        case is Decimal.Type: return (typed("number"), Decimal())
        case is Date.Type: return (typed("string", format: "date-time"), Date())
        case is UUID.Type: return (typed("string", format: "uuid"), UUID())
        case is URL.Type: return (typed("string", format: "uri"), URL(fileURLWithPath: "/"))
        case is Rabbet.JSON.Type: return ([], Rabbet.JSON.null)
        case let choices as any (CaseIterable & RawRepresentable).Type: return try members(of: choices)
        default: return nil
        }
    }

    private func members<T: CaseIterable & RawRepresentable>(of type: T.Type) throws -> (Fields, Any)? {
        let values = try T.allCases.compactMap { $0.rawValue as? any Encodable }.map { try encoded($0) }
        guard let values = list(values), let first = T.allCases.first else { return nil }
        return ([("enum", values)], first)
    }
}

/// A type that can be empty, so that its items may be of the type that holds it.
private protocol Container {
    static var empty: Self { get }
    static func schema(_ writer: SchemaWriter) throws -> Fields
}

extension Optional: Container where Wrapped: Decodable {
    fileprivate static var empty: Self { nil }
    fileprivate static func schema(_ writer: SchemaWriter) throws -> Fields {
        nullable(try writer.describe(Wrapped.self))
    }
}

extension Array: Container where Element: Decodable {
    fileprivate static var empty: Self { [] }
    fileprivate static func schema(_ writer: SchemaWriter) throws -> Fields {
        [("type", quoted("array")), ("items", object(try writer.describe(Element.self)))]
    }
}

extension Set: Container where Element: Decodable {
    fileprivate static var empty: Self { [] }
    fileprivate static func schema(_ writer: SchemaWriter) throws -> Fields {
        try [Element].schema(writer) + [("uniqueItems", "true")]
    }
}

extension Dictionary: Container where Key == String, Value: Decodable {
    fileprivate static var empty: Self { [:] }
    fileprivate static func schema(_ writer: SchemaWriter) throws -> Fields {
        [("type", quoted("object")), ("additionalProperties", object(try writer.describe(Value.self)))]
    }
}

private func nullable(_ schema: Fields) -> Fields { [("anyOf", list([object(schema), #"{"type":"null"}"#]))] }

private final class Probe: Decoder, SingleValueDecodingContainer {
    struct Unsupported: Error {}

    let codingPath: [CodingKey] = []
    let userInfo: [CodingUserInfoKey: Any] = [:]
    private let writer: SchemaWriter
    private var single: Fields?
    private var properties: [(name: String, schema: Fields)] = []
    private var mayBeNull: Set<String?> = []  // keys, or nil for the value itself
    private var listsKeys = false  // as an enum without raw values does, to learn its case

    init(writer: SchemaWriter) { self.writer = writer }

    var schema: Fields? {
        if let single { return mayBeNull.contains(nil) ? nullable(single) : single }
        let schemas: Fields = properties.map { ($0, object(mayBeNull.contains($0) ? nullable($1) : $1)) }
        return listsKeys ? nil : [
            ("type", quoted("object")),
            ("properties", object(schemas)),
            ("required", list(properties.map { quoted($0.name) })),
            ("additionalProperties", "false"),
        ]
    }

    func container<Key: CodingKey>(keyedBy type: Key.Type) -> KeyedDecodingContainer<Key> { .init(Keyed(probe: self)) }
    func unkeyedContainer() throws -> UnkeyedDecodingContainer { throw Unsupported() }
    func singleValueContainer() -> SingleValueDecodingContainer { self }

    func decodeNil() -> Bool {
        mayBeNull.insert(nil)
        return false
    }

    func decode<T: Decodable>(_ type: T.Type) throws -> T {
        let (schema, sample) = try writer.probe(type)
        single = schema
        return sample
    }

    private struct Keyed<Key: CodingKey>: KeyedDecodingContainerProtocol {
        let probe: Probe
        let codingPath: [CodingKey] = []

        var allKeys: [Key] {
            probe.listsKeys = true
            return []
        }

        func contains(_ key: Key) -> Bool { true }

        func decodeNil(forKey key: Key) -> Bool {
            probe.mayBeNull.insert(key.stringValue)
            return false
        }

        func decode<T: Decodable>(_ type: T.Type, forKey key: Key) throws -> T {
            let (schema, sample) = try probe.writer.probe(type)
            probe.properties.removeAll { $0.name == key.stringValue }
            probe.properties.append((key.stringValue, schema))
            return sample
        }

        func decodeIfPresent<T: Decodable>(_ type: T.Type, forKey key: Key) throws -> T? {
            try decode(T?.self, forKey: key)
        }

        func nestedContainer<Inner>(keyedBy type: Inner.Type, forKey key: Key) throws -> KeyedDecodingContainer<Inner> {
            throw Unsupported()
        }

        func nestedUnkeyedContainer(forKey key: Key) throws -> UnkeyedDecodingContainer { throw Unsupported() }
        func superDecoder() throws -> Decoder { throw Unsupported() }
        func superDecoder(forKey key: Key) throws -> Decoder { throw Unsupported() }
    }
}
