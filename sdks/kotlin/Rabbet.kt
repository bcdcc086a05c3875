// A client for `rabbet serve`, for Android and the JVM. It needs Gson, kotlinx-coroutines-core and kotlin-reflect.
//     val contact: Contact = Rabbet().value("Ada Moreau, 36, has just moved to Lyon.")
package rabbet

import com.google.gson.GsonBuilder
import com.google.gson.JsonArray
import com.google.gson.JsonElement
import com.google.gson.JsonObject
import com.google.gson.JsonPrimitive
import com.google.gson.stream.JsonReader
import com.google.gson.stream.JsonToken
import java.io.IOException
import java.lang.reflect.InvocationTargetException
import java.math.BigDecimal
import java.net.HttpURLConnection
import java.net.URI
import java.time.Instant
import java.time.LocalDate
import java.time.OffsetDateTime
import java.util.UUID
import kotlin.concurrent.thread
import kotlin.reflect.KClass
import kotlin.reflect.KFunction
import kotlin.reflect.KType
import kotlin.reflect.KTypeParameter
import kotlin.reflect.KTypeProjection
import kotlin.reflect.full.createType
import kotlin.reflect.full.findAnnotation
import kotlin.reflect.full.primaryConstructor
import kotlin.reflect.full.withNullability
import kotlin.reflect.jvm.isAccessible
import kotlin.reflect.typeOf
import kotlin.time.Duration
import kotlin.time.Duration.Companion.minutes
import kotlin.time.Duration.Companion.seconds
import kotlinx.coroutines.channels.awaitClose
import kotlinx.coroutines.channels.trySendBlocking
import kotlinx.coroutines.ensureActive
import kotlinx.coroutines.flow.Flow
import kotlinx.coroutines.flow.callbackFlow
import kotlinx.coroutines.flow.flow
import kotlinx.coroutines.flow.last
import kotlinx.coroutines.isActive

/** Safe to share, and to call from the main thread. `timeout` is the longest that the server may stay silent. */
class Rabbet(
    baseUrl: String = "http://127.0.0.1:8000/v1",
    private val apiKey: String? = null,
    private val model: String? = null,
    private val timeout: Duration = 10.minutes,
) {
    private val url = URI("${baseUrl.trimEnd('/')}/chat/completions").toURL()

    init {
        require(url.protocol in setOf("http", "https")) { "the base URL must begin with http:// or https://" }
        require(apiKey.orEmpty().all { it in ' '..'~' }) { "the API key must be printable ASCII" }
    }

    /** The answer as a `T`, from which the schema is derived. */
    suspend inline fun <reified T> value(prompt: String, options: Options = Options()): T =
        send(prompt, schema<T>(), options).value

    suspend inline fun <reified T> value(messages: List<Message>, options: Options = Options()): T =
        send(messages, schema<T>(), options).value

    suspend fun <T> value(prompt: String, schema: Schema<T>, options: Options = Options()): T =
        send(prompt, schema, options).value

    suspend fun <T> value(messages: List<Message>, schema: Schema<T>, options: Options = Options()): T =
        send(messages, schema, options).value

    /** The whole reply. */
    suspend fun send(prompt: String, options: Options = Options()) = send(prompt, PLAIN_TEXT, options)

    suspend fun send(messages: List<Message>, options: Options = Options()) = send(messages, PLAIN_TEXT, options)

    suspend fun <T> send(prompt: String, schema: Schema<T>, options: Options = Options()): Reply<T> =
        send(listOf(Message.user(prompt)), schema, options)

    suspend fun <T> send(messages: List<Message>, schema: Schema<T>, options: Options = Options()): Reply<T> =
        (stream(messages, schema, options).last() as Event.Done<T>).reply

    /** The reply's events, of which the last is `Done`. Each collection of the flow asks anew. */
    fun stream(prompt: String, options: Options = Options()) = stream(prompt, PLAIN_TEXT, options)

    fun stream(messages: List<Message>, options: Options = Options()) = stream(messages, PLAIN_TEXT, options)

    fun <T> stream(prompt: String, schema: Schema<T>, options: Options = Options()): Flow<Event<T>> =
        stream(listOf(Message.user(prompt)), schema, options)

    fun <T> stream(messages: List<Message>, schema: Schema<T>, options: Options = Options()): Flow<Event<T>> = flow {
        var history = listOfNotNull(options.system?.let(Message::system)) + messages
        var retries = 0
        var usage = Usage(0, 0)
        while (true) {
            var attempt = Attempt(schema)
            chunks(request(history, schema, options, options.maxRetries - retries)).collect { chunk ->
                chunk.field("usage")?.let { usage += readUsage(it) }
                val choice = chunk.field("choices")?.asJsonArray?.firstOrNull()
                val retry = choice?.field("retry")
                if (retry != null) {
                    attempt = Attempt(schema)
                    emit(Event.Retry(++retries, retry.string("reason").orEmpty()))
                } else if (choice != null) {
                    attempt.add(choice).forEach { emit(it) }
                }
            }
            val reply = attempt.finish(usage, options.tools)
            if (reply.problem == null || options.fallback == Fallback.RAW) {
                reply.toolCalls.forEach { emit(Event.Call(it)) }
                emit(Event.Done(reply))
                break
            }
            if (options.fallback != Fallback.RETRY || retries >= options.maxRetries) {
                throw RabbetException.InvalidOutput(reply.problem, reply.text)
            }
            emit(Event.Retry(++retries, reply.problem))
            history = history + reply.message + correction(reply.toolCalls, reply.problem)
        }
    }

    private fun correction(calls: List<ToolCall>, problem: String): List<Message> {
        val again = "That was refused, because $problem. Answer again, with the corrected answer alone."
        return calls.map { Message.toolResult(it, "Error: the call was not run, because $problem. Make it again.") }
            .ifEmpty { listOf(Message.user(again)) }
    }

    private fun request(messages: List<Message>, schema: Schema<*>, options: Options, retries: Int): String {
        if (schema.json != null && messages.lastOrNull()?.role == "assistant") { // Only the value's end would come.
            val message = "under a schema, the last message cannot be the assistant's"
            throw RabbetException.InvalidRequest(message, "messages")
        }
        val format = schema.json?.let { mapOf("name" to "value", "schema" to it) }
        val fields = present(
            "model" to (options.model ?: model),
            "messages" to messages.map(::writeMessage),
            "response_format" to format?.let { mapOf("type" to "json_schema", "json_schema" to it) },
            "tools" to options.tools.map(::writeTool).ifEmpty { null },
            "tool_choice" to options.toolChoice?.let(::writeToolChoice),
            "channels" to options.channels.map(::writeChannel).ifEmpty { null },
            "fallback" to options.fallback.name.lowercase(),
            "max_retries" to retries,
            "use_grammar" to options.useGrammar,
            "max_tokens" to options.maxTokens,
            "temperature" to options.temperature,
            "seed" to options.seed,
            "stop" to options.stop.ifEmpty { null },
            "n" to 1,
            "stream" to true,
            "stream_options" to mapOf("include_usage" to true, "include_retries" to true),
        )
        options.extra.keys.find { it in fields }?.let {
            throw RabbetException.InvalidRequest("$it cannot be in extra, since the client sets it", it)
        }
        return gson.toJson(fields + options.extra)
    }

    /** The connection blocks, and no interrupt reaches it. So it has a thread that cancellation does not wait for. */
    private fun chunks(body: String): Flow<JsonElement> = callbackFlow {
        val connection = url.openConnection() as HttpURLConnection
        thread(isDaemon = true, name = "rabbet") {
            try {
                post(connection, body)
                if (isActive) readChunks(connection, ::ensureActive) { trySendBlocking(it).getOrThrow() }
                close()
            } catch (error: IOException) {
                close(RabbetException.ConnectionFailed("the connection to ${url.host} failed: $error", error))
            } catch (error: Exception) {
                close(error)
            } finally {
                connection.disconnect()
            }
        }
        awaitClose { thread(isDaemon = true, name = "rabbet") { runCatching(connection::disconnect) } }
    }

    private fun post(connection: HttpURLConnection, body: String) = with(connection) {
        connectTimeout = timeout.inWholeMilliseconds.coerceIn(1, Int.MAX_VALUE.toLong()).toInt()
        readTimeout = connectTimeout
        instanceFollowRedirects = false // The prompt and the key go nowhere else.
        doOutput = true
        setRequestProperty("Content-Type", "application/json")
        apiKey?.let { setRequestProperty("Authorization", "Bearer $it") }
        outputStream.use { it.write(body.toByteArray()) }
    }
}

// What you send

/** What is null is left to the server. `extra` takes any other field of the request, such as `top_p`. */
data class Options(
    val system: String? = null,
    val model: String? = null,
    val tools: List<Tool> = emptyList(),
    val toolChoice: ToolChoice? = null,
    val channels: List<Channel> = emptyList(),
    val fallback: Fallback = Fallback.RETRY,
    val maxRetries: Int = 3,
    val useGrammar: Boolean? = null,
    val maxTokens: Int? = null,
    val temperature: Double? = null,
    val seed: Long? = null,
    val stop: List<String> = emptyList(),
    val extra: Map<String, Any?> = emptyMap(),
)

/** What follows invalid output: another attempt, one without a grammar, or the reply as it is. */
enum class Fallback { RETRY, PROMPT_ONLY, RAW }

/** Each of the `images` is a data URL. */
data class Message(
    val role: String,
    val text: String,
    val images: List<String> = emptyList(),
    val channels: Map<String, String> = emptyMap(),
    val toolCalls: List<ToolCall> = emptyList(),
    val toolCallId: String? = null,
) {
    companion object {
        fun system(text: String) = Message("system", text)
        fun user(text: String, images: List<String> = emptyList()) = Message("user", text, images)
        fun assistant(text: String) = Message("assistant", text)
        fun toolResult(call: ToolCall, text: String) = Message("tool", text, toolCallId = call.id)
    }
}

/** A part of the reply that the model writes between two delimiters. Later prompts show it only if `inPrompt`. */
data class Channel(val name: String, val opener: String, val closer: String, val inPrompt: Boolean = false)

class Tool(val name: String, val description: String, val parameters: Schema<*>)

sealed interface ToolChoice {
    data object Auto : ToolChoice
    data object None : ToolChoice
    data object Required : ToolChoice
    data class Named(val name: String) : ToolChoice
}

/** A JSON Schema, and the way from its values to a `T`. */
class Schema<out T> internal constructor(val json: JsonElement?, internal val read: (String) -> T)

/** Derived from `T`, unless you give `json`. To refuse a value, throw from `check` or from an `init` block. */
inline fun <reified T> schema(json: String? = null, noinline check: (T) -> Unit = {}): Schema<T> =
    schema(typeOf<T>(), json, check)

/** Tells the model what a class or a parameter of its constructor means. */
@Target(AnnotationTarget.CLASS, AnnotationTarget.VALUE_PARAMETER)
annotation class Description(val text: String)

// What you get

sealed interface Event<out T> {
    data class Text(val text: String) : Event<Nothing>

    /** Reasoning is the channel named `reasoning`. */
    data class ChannelText(val channel: String, val text: String) : Event<Nothing>

    /** The whole value so far, not validated. It is parsed only if you read it. */
    class Partial internal constructor(text: () -> String) : Event<Nothing> {
        val value: JsonElement by lazy { checkNotNull(parse(text())) }
    }

    data class Call(val call: ToolCall) : Event<Nothing>

    /** An attempt failed. All events before this one are void. */
    data class Retry(val attempt: Int, val reason: String) : Event<Nothing>

    data class Done<out T>(val reply: Reply<T>) : Event<T>
}

class Reply<out T> internal constructor(
    /** For the history. */
    val message: Message,
    val finishReason: String,
    val usage: Usage,
    /** Why the reply is invalid, under `Fallback.RAW`. */
    val problem: String?,
    /** The server's other fields, such as `overruled`, `closed` and `sources`. */
    val extra: JsonObject,
    private val result: Result<T>,
) {
    val text get() = message.text
    val channels get() = message.channels
    val toolCalls get() = message.toolCalls

    /** Throws `InvalidOutput` if the reply has a problem, was cut off, or is a tool call. */
    val value: T get() = result.getOrThrow()
}

data class ToolCall(val id: String, val name: String, val arguments: JsonObject) {
    /** The arguments as a `T`. Throws `InvalidOutput` if they do not fit. */
    inline fun <reified T> decode(): T = decode(schema<T>("{}"))

    fun <T> decode(schema: Schema<T>): T = schema.decode(arguments.toString()).getOrThrow()
}

/** Of all attempts together. */
data class Usage(val promptTokens: Int, val completionTokens: Int) {
    operator fun plus(other: Usage) =
        Usage(promptTokens + other.promptTokens, completionTokens + other.completionTokens)
}

sealed class RabbetException(override val message: String, cause: Throwable? = null) : Exception(message, cause) {
    class SchemaError(message: String, val path: String?) : RabbetException(message)
    class ContextOverflow(message: String) : RabbetException(message)
    class InvalidOutput(message: String, val text: String, cause: Throwable? = null) : RabbetException(message, cause)
    class Unauthorized(message: String) : RabbetException(message)
    class ModelNotFound(message: String) : RabbetException(message)
    class Busy(message: String, val retryAfter: Duration?) : RabbetException(message)
    class ServerError(message: String) : RabbetException(message)
    class InvalidRequest(message: String, val field: String?) : RabbetException(message)
    class ConnectionFailed(message: String, cause: Throwable? = null) : RabbetException(message, cause)
}

// The request's JSON

private val gson = GsonBuilder().serializeNulls().disableHtmlEscaping().create()

private fun present(vararg fields: Pair<String, Any?>) = mapOf(*fields).filterValues { it != null }

private fun function(vararg fields: Pair<String, Any?>) = mapOf("type" to "function", "function" to present(*fields))

private fun writeMessage(message: Message): Map<String, Any?> = with(message) {
    val parts = images.map { mapOf("type" to "image_url", "image_url" to mapOf("url" to it)) }
    val calls = toolCalls.map { function("name" to it.name, "arguments" to "${it.arguments}") + ("id" to it.id) }
    present(
        "role" to role,
        "content" to if (parts.isEmpty()) text else parts + listOf(mapOf("type" to "text", "text" to text)),
        "reasoning_content" to channels["reasoning"],
        "channels" to (channels - "reasoning").ifEmpty { null },
        "tool_calls" to calls.ifEmpty { null },
        "tool_call_id" to toolCallId,
    )
}

private fun writeTool(tool: Tool) =
    function("name" to tool.name, "description" to tool.description, "parameters" to tool.parameters.json)

private fun writeToolChoice(choice: ToolChoice): Any = when (choice) {
    ToolChoice.Auto -> "auto"
    ToolChoice.None -> "none"
    ToolChoice.Required -> "required"
    is ToolChoice.Named -> function("name" to choice.name)
}

private fun writeChannel(channel: Channel) =
    with(channel) { mapOf("name" to name, "opener" to opener, "closer" to closer, "in_prompt" to inPrompt) }

// The response

/** Null unless the text is JSON. Gson's usual ways in would take much else. */
private fun parse(text: String): JsonElement? = try {
    val reader = JsonReader(text.reader())
    gson.getAdapter(JsonElement::class.java).read(reader).takeIf { reader.peek() == JsonToken.END_DOCUMENT }
} catch (_: IOException) {
    null
}

private fun JsonElement.field(name: String) = (this as? JsonObject)?.get(name)?.takeUnless { it.isJsonNull }

private fun JsonElement.string(name: String) = (field(name) as? JsonPrimitive)?.asString

private fun readUsage(usage: JsonElement) =
    Usage(usage.field("prompt_tokens")?.asInt ?: 0, usage.field("completion_tokens")?.asInt ?: 0)

private fun readChunks(connection: HttpURLConnection, ensureActive: () -> Unit, onChunk: (JsonElement) -> Unit) {
    val status = connection.responseCode
    if (status != 200 || connection.contentType?.startsWith("text/event-stream") != true) {
        val error = connection.errorStream?.reader()?.readText()?.let(::parse)?.field("error")
        throw readError(error, status, connection.getHeaderField("Retry-After")?.toIntOrNull()?.seconds)
    }
    val data = StringBuilder()
    for (line in connection.inputStream.bufferedReader().lineSequence()) {
        ensureActive() // Also at a keep-alive comment: `disconnect` waits for a lock that the next read may take first.
        if (line.startsWith("data:")) data.append(line, "data:".length, line.length)
        if (line.isNotEmpty() || data.isEmpty()) continue
        if (data.toString().trim() == "[DONE]") return
        val chunk = parse(data.toString()) ?: throw RabbetException.ServerError("the server's event is not JSON")
        chunk.field("error")?.let { throw readError(it, status, null) }
        onChunk(chunk)
        data.clear()
    }
    throw RabbetException.ConnectionFailed("the stream ended before the reply did")
}

private fun readError(error: JsonElement?, status: Int, retryAfter: Duration?): RabbetException {
    val message = error?.string("message") ?: "the server answered with the status $status, and not as rabbet does"
    val (code, type) = error?.string("code") to error?.string("type")
    return when {
        code == "invalid_schema" -> RabbetException.SchemaError(message, error?.string("path"))
        code == "context_length_exceeded" -> RabbetException.ContextOverflow(message)
        code == "invalid_output" -> RabbetException.InvalidOutput(message, error?.string("text").orEmpty())
        code == "model_not_found" -> RabbetException.ModelNotFound(message)
        status == 401 || status == 403 -> RabbetException.Unauthorized(message)
        status == 429 || status == 503 || type == "rate_limit_error" -> RabbetException.Busy(message, retryAfter)
        status >= 500 || type == null || type == "server_error" -> RabbetException.ServerError(message)
        else -> RabbetException.InvalidRequest(message, error?.string("param"))
    }
}

/** Turns one attempt's deltas into events, and then into a reply. */
private class Attempt<T>(private val schema: Schema<T>) {
    private class Call(val id: String, val name: String, val arguments: StringBuilder = StringBuilder())

    private val text = StringBuilder()
    private val channels = mutableMapOf<String, StringBuilder>()
    private val calls = mutableMapOf<String?, Call>()
    private val scanner = schema.json?.let { PartialScanner() }
    private var ending: JsonObject? = null

    fun add(choice: JsonElement): List<Event<Nothing>> = buildList {
        if (choice.field("finish_reason") != null) ending = choice.asJsonObject
        val delta = choice.field("delta") ?: return@buildList
        val named = delta.field("channels")?.asJsonObject?.entrySet().orEmpty().map { it.key to it.value.asString }
        for ((name, piece) in named + ("reasoning" to delta.string("reasoning_content"))) {
            if (piece.isNullOrEmpty()) continue
            channels.getOrPut(name) { StringBuilder() }.append(piece)
            add(Event.ChannelText(name, piece))
        }
        delta.string("content")?.takeIf { it.isNotEmpty() }?.let { piece ->
            text.append(piece)
            add(Event.Text(piece))
            scanner?.feed(piece)?.let { add(it) }
        }
        delta.field("tool_calls")?.asJsonArray?.forEach { piece ->
            val function = piece.field("function")
            val new = Call(piece.string("id").orEmpty(), function?.string("name").orEmpty())
            calls.getOrPut(piece.string("index")) { new }.arguments.append(function?.string("arguments").orEmpty())
        }
    }

    fun finish(usage: Usage, tools: List<Tool>): Reply<T> {
        val extra = ending ?: throw RabbetException.ServerError("the reply has no finish reason")
        val reason = extra.string("finish_reason").orEmpty()
        listOf("index", "delta", "logprobs", "finish_reason").forEach { extra.remove(it) }
        val whole = calls.values.mapNotNull { call ->
            (parse("${call.arguments}") as? JsonObject)?.let { ToolCall(call.id, call.name, it) }
        }
        val message = Message("assistant", "$text", channels = channels.mapValues { "${it.value}" }, toolCalls = whole)
        val problem = extra.string("problem") ?: whole.firstNotNullOfOrNull { refusal(it, tools) }
        val noValue = problem ?: when {
            reason == "length" && !extra.has("closed") -> "the reply ran out of tokens"
            calls.isNotEmpty() -> "the reply is a tool call"
            else -> null
        }
        if (noValue != null) {
            val failure = Result.failure<T>(RabbetException.InvalidOutput(noValue, message.text))
            return Reply(message, reason, usage, problem, extra, failure)
        }
        val result = schema.decode(message.text)
        return Reply(message, reason, usage, result.exceptionOrNull()?.message, extra, result)
    }

    private fun refusal(call: ToolCall, tools: List<Tool>): String? =
        tools.find { it.name == call.name }?.parameters?.decode("${call.arguments}")?.exceptionOrNull()
            ?.let { "the call to ${call.name} is invalid: ${it.message}" }
}

// Partial values

/** Reads each character once, to find the longest beginning of a JSON text that only lacks its closers. */
private class PartialScanner {
    private enum class State { VALUE, FIRST_ITEM, KEY, FIRST_KEY, COLON, COMMA, IN_KEY, IN_STRING, IN_WORD, BROKEN }

    private val text = StringBuffer() // synchronized, since an event may be read on another thread
    private var state = State.VALUE
    private var closers = ""
    private var pending = "" // an unfinished escape, number or literal
    private var cut = 0 to ""

    fun feed(piece: String): Event.Partial? {
        val before = cut
        for (char in piece) {
            text.append(char)
            state = next(char)
        }
        val (end, suffix) = cut
        return if (cut == before || state == State.BROKEN) null else Event.Partial { text.substring(0, end) + suffix }
    }

    private fun next(char: Char): State = when (state) {
        State.BROKEN -> state
        State.IN_KEY, State.IN_STRING -> inString(char)
        State.IN_WORD -> inWord(char)
        else -> if (char in " \t\r\n") state else between(char)
    }

    private fun between(char: Char): State {
        val startsValue = state == State.VALUE || state == State.FIRST_ITEM
        val mayClose = state == State.COMMA || state == State.FIRST_ITEM || state == State.FIRST_KEY
        return when {
            mayClose && char == closers.firstOrNull() -> nest(closers.drop(1), State.COMMA)
            startsValue && char == '{' -> nest("}$closers", State.FIRST_KEY)
            startsValue && char == '[' -> nest("]$closers", State.FIRST_ITEM)
            startsValue && char == '"' -> mark(State.IN_STRING, "\"")
            startsValue -> inWord(char)
            char == '"' && (state == State.KEY || state == State.FIRST_KEY) -> State.IN_KEY
            char == ':' && state == State.COLON -> State.VALUE
            char == ',' && state == State.COMMA && closers != "" -> if (closers[0] == '}') State.KEY else State.VALUE
            else -> State.BROKEN
        }
    }

    private fun inWord(char: Char): State {
        if (char !in ",]} \t\r\n") {
            pending += char
            return if (pending.length > 1000) State.BROKEN else State.IN_WORD
        }
        if (!WORD.matches(pending)) return State.BROKEN
        pending = ""
        cut = text.length - 1 to closers
        state = State.COMMA
        return next(char)
    }

    private fun inString(char: Char): State {
        if (pending != "" || char == '\\') {
            pending += char
            if (!ESCAPE.matches(pending)) return if (pending.length < 12) state else State.BROKEN
            pending = ""
        } else if (char == '"') {
            return if (state == State.IN_KEY) State.COLON else mark(State.COMMA)
        }
        return if (char < ' ') State.BROKEN else if (state == State.IN_KEY) state else mark(state, "\"")
    }

    private fun nest(inside: String, then: State): State {
        closers = inside
        return if (closers.length > 255) State.BROKEN else mark(then) // as deep as Gson reads
    }

    private fun mark(then: State, quote: String = "") = then.also { cut = text.length to quote + closers }

    private companion object {
        val WORD = Regex("""true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?""")
        val ESCAPE = Regex("""\\["\\/bfnrt]|\\u(?i:(?!d[89a-f])[0-9a-f]{4}|d[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})""")
    }
}

// Kotlin's types. Gson alone would skip constructors, and with them defaults, null checks and `init` blocks.

private val PLAIN_TEXT = Schema(null) { it }

@PublishedApi
internal fun <T> schema(type: KType, json: String?, check: (T) -> Unit): Schema<T> {
    val given = json?.let { parse(it) ?: throw RabbetException.SchemaError("the schema is not JSON", null) }
    return Schema(given ?: SchemaWriter().write(type)) { text ->
        @Suppress("UNCHECKED_CAST")
        (decode(requireNotNull(parse(text)) { "it is not JSON" }, type, "") as T).also(check)
    }
}

private fun <T> Schema<T>.decode(text: String): Result<T> = try {
    Result.success(read(text))
} catch (error: RabbetException.SchemaError) {
    throw error // The type is at fault, which no other answer can mend.
} catch (error: Exception) {
    val cause = (error as? InvocationTargetException)?.cause ?: error
    Result.failure(RabbetException.InvalidOutput(cause.message ?: "$cause", text, cause))
}

private class Scalar(val type: String, val format: String? = null, val read: (JsonPrimitive) -> Any) {
    fun fits(json: JsonPrimitive) = when (type) {
        "string" -> json.isString
        "boolean" -> json.isBoolean
        else -> json.isNumber
    }
}

private val SCALARS: Map<KClass<*>, Scalar> = mapOf(
    String::class to Scalar("string") { it.asString },
    Boolean::class to Scalar("boolean") { it.asBoolean },
    Int::class to Scalar("integer") { it.asBigDecimal.intValueExact() },
    Long::class to Scalar("integer") { it.asBigDecimal.longValueExact() },
    Double::class to Scalar("number") { it.asDouble.also { number -> require(number.isFinite()) } },
    Float::class to Scalar("number") { it.asFloat.also { number -> require(number.isFinite()) } },
    BigDecimal::class to Scalar("number") { it.asBigDecimal },
    LocalDate::class to Scalar("string", "date") { LocalDate.parse(it.asString) },
    OffsetDateTime::class to Scalar("string", "date-time") { OffsetDateTime.parse(it.asString) },
    Instant::class to Scalar("string", "date-time") { OffsetDateTime.parse(it.asString).toInstant() },
    UUID::class to Scalar("string", "uuid") { UUID.fromString(it.asString) },
)

private fun unsupported(type: KType) =
    RabbetException.SchemaError("$type has no schema: use a data class, an enum, a collection or JsonElement", null)

private val KType.kind get() = classifier as? KClass<*> ?: throw unsupported(this)

private val KType.members get() = kind.java.enumConstants?.associateBy { (it as Enum<*>).name }

/** Of a list, a set or a map, whose keys JSON can only hold as strings. */
private val KType.item: KType
    get() = arguments.last().type?.takeIf { kind != Map::class || arguments[0].type?.classifier == String::class }
        ?: throw unsupported(this)

private val KType.constructor: KFunction<Any>
    get() = kind.takeUnless { it.isAbstract || it.isSealed || it.isInner }
        ?.takeUnless { it.qualifiedName.orEmpty().startsWith("kotlin.") }
        ?.primaryConstructor?.apply { isAccessible = true } ?: throw unsupported(this)

/** A parameter's type, with the `T` of a generic owner filled in. */
private fun KType.within(owner: KType): KType {
    val variable = classifier as? KTypeParameter
    if (variable == null) {
        val filled = arguments.map { KTypeProjection(it.variance, it.type?.within(owner)) }
        return if (filled.isEmpty()) this else kind.createType(filled, isMarkedNullable)
    }
    val given = owner.arguments[owner.kind.typeParameters.indexOfFirst { it.name == variable.name }].type
    return given?.withNullability(isMarkedNullable || given.isMarkedNullable) ?: throw unsupported(owner)
}

private class SchemaWriter {
    private val open = mutableSetOf<KType>()
    private val recursive = mutableMapOf<KType, String>()
    private val definitions = mutableMapOf<String, Any>()

    fun write(type: KType): JsonElement = gson.toJsonTree(of(type) + present("\$defs" to definitions.ifEmpty { null }))

    private fun of(type: KType): Map<String, Any?> {
        if (type.isMarkedNullable) {
            return mapOf("anyOf" to listOf(of(type.withNullability(false)), mapOf("type" to "null")))
        }
        SCALARS[type.kind]?.let { return present("type" to it.type, "format" to it.format) }
        type.members?.let { return present("description" to description(type), "enum" to it.keys) }
        return when (type.kind) {
            JsonElement::class -> emptyMap()
            JsonObject::class -> mapOf("type" to "object")
            List::class -> mapOf("type" to "array", "items" to of(type.item))
            Set::class -> mapOf("type" to "array", "items" to of(type.item), "uniqueItems" to true)
            Map::class -> mapOf("type" to "object", "additionalProperties" to of(type.item))
            else -> ofClass(type)
        }
    }

    private fun ofClass(type: KType): Map<String, Any?> {
        if (!open.add(type)) {
            return mapOf("\$ref" to "#/\$defs/" + recursive.getOrPut(type) { "type${recursive.size + 1}" })
        }
        val parameters = type.constructor.parameters
        val properties = parameters.associate {
            it.name to of(it.type.within(type)) + present("description" to it.findAnnotation<Description>()?.text)
        }
        open.remove(type)
        return present(
            "description" to description(type),
            "type" to "object",
            "properties" to properties,
            "required" to parameters.filterNot { it.isOptional }.map { it.name },
            "additionalProperties" to false,
        ).also { schema -> recursive[type]?.let { definitions[it] = schema } }
    }

    private fun description(type: KType) = type.kind.findAnnotation<Description>()?.text
}

private fun decode(json: JsonElement, type: KType, path: String): Any? {
    fun misfit(): Nothing = throw IllegalArgumentException("${path.ifEmpty { "it" }} is no ${type.kind.simpleName}")
    fun fields() = (json as? JsonObject ?: misfit()).entrySet().associate { it.key to it.value }
    fun items() = (json as? JsonArray ?: misfit()).mapIndexed { i, item -> decode(item, type.item, "$path/$i") }

    if (json.isJsonNull && type.isMarkedNullable) return null
    SCALARS[type.kind]?.let { scalar ->
        return (json as? JsonPrimitive)?.takeIf(scalar::fits)?.runCatching(scalar.read)?.getOrNull() ?: misfit()
    }
    type.members?.let { return it[(json as? JsonPrimitive)?.asString.orEmpty()] ?: misfit() }
    return when (type.kind) {
        JsonElement::class -> json
        JsonObject::class -> json as? JsonObject ?: misfit()
        List::class -> items()
        Set::class -> items().toSet()
        Map::class -> fields().mapValues { decode(it.value, type.item, "$path/${it.key}") }
        else -> construct(type, type.constructor, fields(), path)
    }
}

private fun construct(type: KType, constructor: KFunction<Any>, fields: Map<String, JsonElement>, path: String): Any {
    val arguments = constructor.parameters.filter { "${it.name}" in fields || !it.isOptional }.associateWith {
        val wanted = it.type.within(type)
        val json = fields["${it.name}"]
        require(json != null || wanted.isMarkedNullable) { "$path/${it.name} is missing" }
        json?.let { given -> decode(given, wanted, "$path/${it.name}") }
    }
    return constructor.callBy(arguments)
}
