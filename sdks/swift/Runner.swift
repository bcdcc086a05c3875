// Does the jobs of the shared cases with the client, as ../cases/README.md describes. Apps do not need this file.
import Foundation

typealias JSON = Rabbet.JSON

struct Contact: Codable {
    let name: String
    let age: Int
    let city: String
}

enum Size: String, Codable, CaseIterable { case small, large }

struct Box<Item: Codable & Sendable>: Codable { let item: Item }

struct Part: Codable {
    let name: String
    let parts: [Part]
}

struct Order: Codable {
    let id: UUID
    let placed: Date
    let size: Size
    let paid: Bool
    let note: String?
    let tags: Set<String>
    let prices: [String: Double]
    let boxes: [Box<Int?>]
    let part: Part
}

struct Underivable: Codable {
    enum Shape: Codable { case circle(radius: Int), dot }
    let shape: Shape
}

enum Priority: Int, Codable { case low, high }

struct Refusal: LocalizedError {
    let errorDescription: String?
    init(_ reason: String) { errorDescription = reason }
}

func show(_ value: some Encodable) -> JSON {
    let encoder = JSONEncoder()
    encoder.dateEncodingStrategy = .iso8601
    return try! JSONDecoder().decode(JSON.self, from: encoder.encode(value))
}

func show(call: Rabbet.ToolCall) -> [String: JSON] { ["name": show(call.name), "arguments": try! call.decode()] }

func show<T>(event: Rabbet.Event<T>) -> JSON? {
    switch event {
    case .text(let text): ["type": "text", "text": show(text)]
    case .channel(let name, let text): ["type": "channel", "channel": show(name), "text": show(text)]
    case .partial(let partial): ["type": "partial", "value": partial.value]
    case .toolCall(let call): .object(show(call: call).merging(["type": "tool_call"]) { $1 })
    case .retry(let attempt, let reason): ["type": "retry", "attempt": show(attempt), "reason": show(reason)]
    case .done: nil
    }
}

func show<T>(reply: Rabbet.Reply<T>) -> JSON {
    [
        "text": show(reply.text),
        "channels": show(reply.channels),
        "tool_calls": show(reply.toolCalls.map(show(call:))),
        "finish_reason": show(reply.finishReason),
        "problem": show(reply.problem),
        "usage": show(["prompt_tokens": reply.usage.promptTokens, "completion_tokens": reply.usage.completionTokens]),
    ]
}

func show(error: RabbetError) -> JSON {
    let details: [String: JSON] = switch error {
    case .schemaError(_, let path): ["kind": "SchemaError", "path": show(path)]
    case .contextOverflow: ["kind": "ContextOverflow"]
    case .invalidOutput(_, let text): ["kind": "InvalidOutput", "text": show(text)]
    case .unauthorized: ["kind": "Unauthorized"]
    case .modelNotFound: ["kind": "ModelNotFound"]
    case .busy(_, let retryAfter): ["kind": "Busy", "retry_after": show(retryAfter)]
    case .serverError: ["kind": "ServerError"]
    case .invalidRequest(_, let field): ["kind": "InvalidRequest", "field": show(field)]
    case .connectionFailed: ["kind": "ConnectionFailed"]
    }
    return .object(details.merging(["message": show(error.localizedDescription)]) { $1 })
}

struct Job {
    let json: JSON
    var messages: [Rabbet.Message]
    var toolResults: [String]?
    var outcome: [String: JSON] = [:]

    var client: Rabbet { Rabbet(baseURL: URL(string: json["url"]!.string!)!, apiKey: json["api_key"]?.string) }

    var options: Rabbet.Options {
        let given = json["options"] ?? [:]
        let choices: [String: Rabbet.ToolChoice] = ["auto": .auto, "none": .never, "required": .required]
        var options = Rabbet.Options(system: given["system"]?.string, model: given["model"]?.string)
        for tool in json["tools"]?.array ?? [] {
            let text = { (name: String) in tool[name]!.string! }
            options.tools.append(.init(text("name"), description: text("description"), parameters: text("parameters")))
        }
        for channel in json["channels"]?.array ?? [] {
            let text = { (name: String) in channel[name]!.string! }
            options.channels.append(.init(text("name"), opener: text("opener"), closer: text("closer")))
        }
        if let name = given["tool_choice"]?.string { options.toolChoice = choices[name] ?? .named(name) }
        if let name = given["fallback"]?.string { options.fallback = .init(rawValue: name)! }
        if let count = given["max_retries"]?.int { options.maxRetries = count }
        options.useGrammar = given["use_grammar"]?.bool
        options.maxTokens = given["max_tokens"]?.int
        options.temperature = given["temperature"]?.double
        options.seed = given["seed"]?.int
        options.stop = given["stop"]?.array?.compactMap(\.string) ?? []
        options.extra = given["extra"]?.object ?? [:]
        return options
    }

    mutating func run() async -> JSON {
        let (schema, wantsAdult) = (json["schema"]?.string, json["check"] != nil)
        do {
            switch json["type"]?.string {
            case "Contact":
                try await ask(Contact.self) { if wantsAdult && $0.age < 18 { throw Refusal("must be an adult") } }
            case "Given":
                try await ask(Contact.self, schema) { if $0.name.isEmpty { throw Refusal("must have a name") } }
            case "Order": try await ask(Order.self)
            case "Priority": try await ask(Priority.self)
            case "Underivable": try await ask(Underivable.self)
            case _ where schema != nil: try await ask(JSON.self, schema)
            case _ where json["call"] == "send": try await finish(client.send(messages, options: options))
            default: try await finish(read(client.stream(messages, options: options)))
            }
        } catch is CancellationError {
            outcome["cancelled"] = true
        } catch {
            outcome["error"] = show(error: error as! RabbetError)
        }
        return .object(outcome)
    }

    mutating func ask<T: Codable & Sendable>(
        _ type: T.Type, _ schema: String? = nil, check: @escaping @Sendable (T) throws -> Void = { _ in }
    ) async throws {
        switch json["call"]?.string {
        case "value":
            let value: T = try await client.value(messages, schema: schema, options: options, check: check)
            outcome["value"] = show(value)
        case "send": try await finish(client.send(messages, as: type, schema: schema, options: options, check: check))
        default:
            try await finish(read(client.stream(messages, as: type, schema: schema, options: options, check: check)))
        }
    }

    mutating func read<T>(_ stream: Rabbet.Events<T>) async throws -> Rabbet.Reply<T> {
        var events: [JSON] = []
        defer { outcome["events"] = .array(events) }
        for try await event in stream {
            if let shown = show(event: event) { events.append(shown) }
            if case .done(let reply) = event { return reply }
            if case .text = event, json["cancel"] == "leave" { throw CancellationError() }
        }
        fatalError("the stream ended with neither a reply nor an error")
    }

    mutating func finish<T: Encodable>(_ reply: Rabbet.Reply<T>) async throws {
        outcome["reply"] = show(reply: reply)
        if T.self != String.self && json["tools"] == nil { outcome["value"] = show(try reply.value) }
        guard let toolResults else { return }
        let results = zip(reply.toolCalls, toolResults).map { Rabbet.Message.toolResult($0, $1) }
        var next = Job(json: json, messages: messages + [reply.message] + results)
        outcome["then"] = await next.run()
    }
}

@main enum Runner {
    static func main() async throws {
        while let line = readLine() {
            let json = try JSONDecoder().decode(JSON.self, from: Data(line.utf8))
            let call = Task.detached {
                let prompt = Rabbet.Message.user(json["prompt"]!.string!, images: try json["images"]?.decode() ?? [])
                var job = Job(json: json, messages: [prompt], toolResults: try json["tool_results"]?.decode())
                return await job.run()
            }
            if json["cancel"] == "signal" {
                _ = readLine()
                call.cancel()
            }
            FileHandle.standardOutput.write(Data("\(try await call.value)\n".utf8))
        }
    }
}
