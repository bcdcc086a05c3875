// Streams a contact from `rabbet serve`, and shows it while it fills in.
// JARS is a class path with Gson and kotlinx-coroutines-core:
//     kotlinc -cp "$JARS" sdks/kotlin/Rabbet.kt examples/contact.kt -d contact.jar
//     kotlin -cp "$JARS:contact.jar" ContactKt http://127.0.0.1:8000/v1
import rabbet.Event
import rabbet.Options
import rabbet.Rabbet
import rabbet.schema

data class Contact(val name: String, val age: Int, val city: String)

suspend fun main(arguments: Array<String>) {
    val rabbet = Rabbet(requireNotNull(arguments.singleOrNull()) { "usage: contact BASE_URL" })
    rabbet.stream("Ada Moreau, 36, has just moved to Lyon.", schema<Contact>(), Options(maxRetries = 2)).collect {
        if (it is Event.Partial) println(it.value)
        if (it is Event.Done) with(it.reply.value) { println("$name is $age and lives in $city.") }
    }
}
