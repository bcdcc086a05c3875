// Does the jobs of the shared cases with the client, as ../cases/README.md describes. Apps do not need this file.
package runner

import com.google.gson.GsonBuilder
import com.google.gson.JsonElement
import com.google.gson.JsonObject
import com.google.gson.JsonParser
import com.google.gson.JsonPrimitive
import com.google.gson.JsonSerializer
import java.time.Instant
import java.util.UUID
import kotlinx.coroutines.Dispatchers
import kotlinx.coroutines.async
import kotlinx.coroutines.cancelAndJoin
import kotlinx.coroutines.flow.first
import kotlinx.coroutines.flow.onEach
import kotlinx.coroutines.runBlocking
import rabbet.*

data class Contact(val name: String, val age: Int, val city: String)

data class Adult(val name: String, val age: Int, val city: String) {
    init {
        require(age >= 18) { "must be an adult" }
    }
}

enum class Size { small, large }

data class Box<T>(val item: T)

data class Part(val name: String, val parts: List<Part>)

private data class Order(
    val id: UUID,
    val placed: Instant,
    val size: Size,
    val paid: Boolean,
    val note: String?,
    val tags: Set<String>,
    val prices: Map<String, Double>,
    val boxes: List<Box<Int?>>,
    val part: Part,
)

data class Defaults(@Description("In years.") val age: Int, val city: String = "Lyon")

data class Underivable(val callback: Runnable)

val gson = GsonBuilder().serializeNulls()
    .registerTypeAdapter(Instant::class.java, JsonSerializer<Instant> { time, _, _ -> JsonPrimitive("$time") })
    .create()

fun JsonElement.text(name: String) = asJsonObject[name]?.asString

fun JsonElement.list(name: String) = asJsonObject[name]?.asJsonArray?.toList().orEmpty()

fun schemaOf(job: JsonObject): Schema<Any?>? = when (job.text("type")) {
    "Contact" -> if (job.has("check")) schema<Adult>() else schema<Contact>()
    "Given" -> schema<Contact>(job.text("schema")) { require(it.name != "") { "must have a name" } }
    "Order" -> schema<Order>()
    "Defaults" -> schema<Defaults>()
    "Underivable" -> schema<Underivable>()
    else -> job.text("schema")?.let { schema<JsonElement>(it) }
}

fun optionsOf(job: JsonObject): Options {
    val given = job.getAsJsonObject("options") ?: JsonObject()
    val choices = mapOf("auto" to ToolChoice.Auto, "none" to ToolChoice.None, "required" to ToolChoice.Required)
    return Options(
        system = given.text("system"),
        model = given.text("model"),
        tools = job.list("tools").map {
            val parameters = schema<JsonObject>(it.text("parameters")) { arguments ->
                require(arguments.text("port") != "Paris") { "Paris is not by the sea" }
            }
            Tool(it.text("name")!!, it.text("description")!!, parameters)
        },
        toolChoice = given.text("tool_choice")?.let { choices[it] ?: ToolChoice.Named(it) },
        channels = job.list("channels").map { Channel(it.text("name")!!, it.text("opener")!!, it.text("closer")!!) },
        fallback = given.text("fallback")?.let { Fallback.valueOf(it.uppercase()) } ?: Options().fallback,
        maxRetries = given["max_retries"]?.asInt ?: Options().maxRetries,
        useGrammar = given["use_grammar"]?.asBoolean,
        maxTokens = given["max_tokens"]?.asInt,
        temperature = given["temperature"]?.asDouble,
        seed = given["seed"]?.asLong,
        stop = given.list("stop").map { it.asString },
        extra = given.getAsJsonObject("extra")?.entrySet().orEmpty().associate { it.key to it.value },
    )
}

fun show(call: ToolCall) = mapOf("name" to call.name, "arguments" to call.decode<JsonObject>())

fun show(event: Event<*>): Map<String, Any?>? = when (event) {
    is Event.Text -> mapOf("type" to "text", "text" to event.text)
    is Event.ChannelText -> mapOf("type" to "channel", "channel" to event.channel, "text" to event.text)
    is Event.Partial -> mapOf("type" to "partial", "value" to event.value)
    is Event.Call -> mapOf("type" to "tool_call") + show(event.call)
    is Event.Retry -> mapOf("type" to "retry", "attempt" to event.attempt, "reason" to event.reason)
    is Event.Done -> null
}

fun show(reply: Reply<*>) = mapOf(
    "text" to reply.text,
    "channels" to reply.channels,
    "tool_calls" to reply.toolCalls.map { show(it) },
    "finish_reason" to reply.finishReason,
    "problem" to reply.problem,
    "usage" to mapOf("prompt_tokens" to reply.usage.promptTokens, "completion_tokens" to reply.usage.completionTokens),
)

fun show(error: RabbetException) = mapOf("kind" to error::class.simpleName, "message" to error.message) + when (error) {
    is RabbetException.SchemaError -> mapOf("path" to error.path)
    is RabbetException.InvalidOutput -> mapOf("text" to error.text)
    is RabbetException.InvalidRequest -> mapOf("field" to error.field)
    is RabbetException.Busy -> mapOf("retry_after" to error.retryAfter?.inWholeSeconds)
    else -> emptyMap()
}

suspend fun ask(job: JsonObject, messages: List<Message>): Map<String, Any?> = buildMap {
    try {
        val client = Rabbet(job.text("url")!!, job.text("api_key"))
        val (schema, options) = schemaOf(job) to optionsOf(job)
        if (job.text("call") == "value") {
            put("value", client.value(messages, schema!!, options))
            return@buildMap
        }
        val reply = if (job.text("call") == "send") {
            schema?.let { client.send(messages, it, options) } ?: client.send(messages, options)
        } else {
            val events = mutableListOf<Any>().also { put("events", it) }
            val stream = schema?.let { client.stream(messages, it, options) } ?: client.stream(messages, options)
            val last = stream.onEach { show(it)?.let(events::add) }
                .first { it is Event.Done || (it is Event.Text && job.text("cancel") == "leave") }
            (last as? Event.Done)?.reply ?: return mapOf("events" to events, "cancelled" to true)
        }
        put("reply", show(reply))
        if (schema != null && !job.has("tools")) put("value", reply.value)
        job.remove("tool_results")?.asJsonArray?.let { texts ->
            val results = reply.toolCalls.zip(texts) { call, text -> Message.toolResult(call, text.asString) }
            put("then", ask(job, messages + reply.message + results))
        }
    } catch (error: RabbetException) {
        put("error", show(error))
    }
}

fun main() = runBlocking {
    val input = System.`in`.bufferedReader()
    while (true) {
        val job = JsonParser.parseString(input.readLine() ?: break).asJsonObject
        val cancels = job.text("cancel") == "signal"
        val prompt = Message.user(job.text("prompt")!!, job.list("images").map { it.asString })
        val call = async(Dispatchers.Default) { ask(job, listOf(prompt)) }
        if (cancels) {
            input.readLine()
            call.cancelAndJoin()
        }
        val outcome = if (cancels && call.isCancelled) mapOf("cancelled" to true) else call.await()
        System.out.write("${gson.toJson(outcome)}\n".toByteArray())
        System.out.flush()
    }
}
