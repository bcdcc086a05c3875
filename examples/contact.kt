// Streams a contact from `rabbet serve`, with Gson and the HTTP client that the JVM and Android both have.
//     kotlinc -cp gson.jar examples/contact.kt -d contact.jar
//     kotlin -cp gson.jar:contact.jar ContactKt http://127.0.0.1:8000/v1
import com.google.gson.Gson
import java.io.IOException
import java.net.HttpURLConnection
import java.net.URI

data class Contact(val name: String, val age: Int, val city: String)

class Chunk(val choices: List<Choice>?, val error: Failure?)
class Choice(val delta: Delta)
class Delta(val content: String?)
class Failure(val message: String)

val gson = Gson()

val schema = mapOf(
    "type" to "object",
    "properties" to mapOf(
        "name" to mapOf("type" to "string"),
        "age" to mapOf("type" to "integer"),
        "city" to mapOf("type" to "string"),
    ),
    "required" to listOf("name", "age", "city"),
    "additionalProperties" to false,
)

fun streamContact(baseUrl: String, prompt: String, onText: (String) -> Unit): Contact {
    val request = mapOf(
        "messages" to listOf(mapOf("role" to "user", "content" to prompt)),
        "response_format" to mapOf(
            "type" to "json_schema",
            "json_schema" to mapOf("name" to "contact", "schema" to schema),
        ),
        "stream" to true,
        "fallback" to "retry",
        "max_retries" to 2,
    )
    val connection = URI("$baseUrl/chat/completions").toURL().openConnection() as HttpURLConnection
    connection.doOutput = true
    connection.setRequestProperty("Content-Type", "application/json")
    connection.outputStream.writer().use { gson.toJson(request, it) }
    if (connection.responseCode != 200) throw IOException(connection.errorStream?.reader()?.readText())

    val text = StringBuilder()
    connection.inputStream.reader().forEachLine { line ->
        if (line.startsWith("data: {")) {
            val chunk = gson.fromJson(line.removePrefix("data: "), Chunk::class.java)
            chunk.error?.let { throw IOException(it.message) }
            chunk.choices?.firstOrNull()?.delta?.content?.also(onText)?.let(text::append)
        }
    }
    return gson.fromJson(text.toString(), Contact::class.java)
}

fun main(arguments: Array<String>) {
    val baseUrl = requireNotNull(arguments.singleOrNull()) { "usage: contact BASE_URL" }
    val contact = streamContact(baseUrl, "Ada Moreau, 36, has just moved to Lyon.", ::print)
    println("\n${contact.name} is ${contact.age} and lives in ${contact.city}.")
}
