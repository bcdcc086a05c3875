// Streams a contact from `rabbet serve`, and shows it while it fills in.
//     swiftc sdks/swift/Rabbet.swift examples/contact.swift -o contact && ./contact http://127.0.0.1:8000/v1
import Foundation

struct Contact: Decodable {
    let name: String
    let age: Int
    let city: String
}

@main enum Example {
    static func main() async {
        guard CommandLine.arguments.count == 2, let url = URL(string: CommandLine.arguments[1]) else {
            fail("usage: contact BASE_URL")
        }
        let (rabbet, prompt) = (Rabbet(baseURL: url), "Ada Moreau, 36, has just moved to Lyon.")
        do {
            for try await event in rabbet.stream(prompt, as: Contact.self, options: .init(maxRetries: 2)) {
                if case .partial(let partial) = event { print(partial.value) }
                if case .done(let reply) = event {
                    let contact = try reply.value
                    print("\(contact.name) is \(contact.age) and lives in \(contact.city).")
                }
            }
        } catch {
            fail(error.localizedDescription)
        }
    }

    static func fail(_ message: String) -> Never {
        FileHandle.standardError.write(Data("\(message)\n".utf8))
        exit(1)
    }
}
