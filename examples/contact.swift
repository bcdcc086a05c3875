// Streams a contact from `rabbet serve`, with Foundation alone.
//     swiftc examples/contact.swift -o contact && ./contact http://127.0.0.1:8000/v1
import Foundation
#if canImport(FoundationNetworking)
import FoundationNetworking
#endif

struct Contact: Decodable {
    let name: String
    let age: Int
    let city: String
}

struct Chunk: Decodable {
    struct Delta: Decodable { let content: String? }
    struct Choice: Decodable { let delta: Delta }
    struct Failure: Decodable, Error { let message: String }
    let choices: [Choice]?
    let error: Failure?
}

// Text, since a dictionary would shuffle the properties, and the model writes them in the schema's order.
let body = """
    {
      "messages": [{"role": "user", "content": "Ada Moreau, 36, has just moved to Lyon."}],
      "response_format": {"type": "json_schema", "json_schema": {"name": "contact", "schema": {
        "type": "object",
        "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "city": {"type": "string"}},
        "required": ["name", "age", "city"],
        "additionalProperties": false
      }}},
      "stream": true,
      "fallback": "retry",
      "max_retries": 2
    }
    """

/// A response's lines as they arrive. On Apple's systems, `URLSession.bytes(for:)` can take its place.
final class Lines: NSObject, URLSessionDataDelegate, @unchecked Sendable {
    let (stream, output) = AsyncThrowingStream.makeStream(of: Data.self)
    private var unfinished = Data()

    func urlSession(_ session: URLSession, dataTask: URLSessionDataTask, didReceive data: Data) {
        var lines = (unfinished + data).split(separator: UInt8(ascii: "\n"), omittingEmptySubsequences: false)
        unfinished = lines.removeLast()
        lines.forEach { output.yield($0) }
    }

    func urlSession(_ session: URLSession, task: URLSessionTask, didCompleteWithError error: Error?) {
        output.yield(unfinished)
        output.finish(throwing: error)
    }
}

func streamContact(from base: URL) async throws -> Contact {
    var request = URLRequest(url: base.appendingPathComponent("chat/completions"))
    request.httpMethod = "POST"
    request.setValue("application/json", forHTTPHeaderField: "Content-Type")
    request.httpBody = Data(body.utf8)
    let lines = Lines()
    let session = URLSession(configuration: .ephemeral, delegate: lines, delegateQueue: nil)
    defer { session.invalidateAndCancel() }
    session.dataTask(with: request).resume()

    var text = Data()
    for try await line in lines.stream {
        // An event follows "data: ". A refusal is bare JSON.
        let json = line.starts(with: "data: ".utf8) ? line.dropFirst(6) : line
        guard json.first == UInt8(ascii: "{") else { continue }
        let chunk = try JSONDecoder().decode(Chunk.self, from: json)
        if let failure = chunk.error { throw failure }
        let piece = Data((chunk.choices?.first?.delta.content ?? "").utf8)
        FileHandle.standardOutput.write(piece)
        text += piece
    }
    return try JSONDecoder().decode(Contact.self, from: text)
}

func fail(_ message: String) -> Never {
    FileHandle.standardError.write(Data("\(message)\n".utf8))
    exit(1)
}

guard CommandLine.arguments.count == 2, let base = URL(string: CommandLine.arguments[1]) else {
    fail("usage: contact BASE_URL")
}
do {
    let contact = try await streamContact(from: base)
    print("\n\(contact.name) is \(contact.age) and lives in \(contact.city).")
} catch {
    fail("\(error)")
}
