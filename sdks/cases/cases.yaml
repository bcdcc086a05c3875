# README.md describes the format.

shared:
  - &contact
    prompt: Ada, 36, has just moved to Lyon.
    type: Contact
    schema:
      type: object
      properties: {name: {type: string}, age: {type: integer}, city: {type: string}}
      required: [name, age, city]
      additionalProperties: false
  - &ada {name: Ada, age: 36, city: Lyon}
  - &ada_text '{"name": "Ada", "age": 36, "city": "Lyon"}'
  - &bob_text '{"name": "Bob", "age": 41, "city": "Paris"}' # fails where Paris is a stop string
  - &child_text '{"name": "Kim", "age": 12, "city": "Cork"}'
  - &tide
    name: tide
    description: The height of the tide at a port.
    parameters: {type: object, properties: {port: {type: string}}, required: [port], additionalProperties: false}
  - &brest "<tool_call>\n{\"name\": \"tide\", \"arguments\": {\"port\": \"Brest\"}}\n</tool_call>"
  - &both_ports "<tool_call>\n{\"name\": \"tide\", \"arguments\": {\"port\": \"Brest\"}}\n</tool_call>\n\
    <tool_call>\n{\"name\": \"tide\", \"arguments\": {\"port\": \"Cork\"}}\n</tool_call>"
  - &both_calls [{name: tide, arguments: {port: Brest}}, {name: tide, arguments: {port: Cork}}]
  - &awkward "\u0301é 東京 🦉 👩‍👩‍👧 a\u2028b\u0085c" # a mark that joins what is before it, and line breaks that SSE has not
  - &long "One, two, three, four, five, six, seven, eight, nine, ten, eleven, twelve, thirteen, fourteen, fifteen."

cases:
  # Values and text

  a typed value in one line:
    script: [*ada_text]
    job: {<<: *contact, call: value}
    expect: {value: *ada}
    prompt: ["Ada, 36, has just moved to Lyon."]

  a value that is no object:
    script: ["36"]
    job: {call: value, prompt: "How old?", schema: {type: integer}}
    expect: {value: 36}

  plain text with a system message:
    script: [Paris.]
    job: {call: send, prompt: The capital of France., options: {system: Be brief., temperature: 0, seed: 7}}
    expect: {reply: {text: Paris., finish_reason: stop, problem: null, tool_calls: [], channels: {}}}
    prompt: [system, Be brief., user, The capital of France.]

  text that runs out of tokens:
    script: [*long]
    job: {call: stream, prompt: Count., options: {max_tokens: 8}}
    expect: {reply: {text: "One, two", finish_reason: length, usage: {completion_tokens: 8}}}

  a value that runs out of tokens is an error:
    script: [*ada_text]
    job: {<<: *contact, call: value, options: {max_tokens: 12}}
    expect: {error: {kind: InvalidOutput, text: {has: '{"name"'}}}

  a value that the server closes, asked for by an extra field:
    script: ['"One, two, three, four, five, six."']
    job: {call: value, prompt: Count., schema: {type: string}, options: {max_tokens: 12, extra: {close_on_length: true}}}
    expect: {value: {has: "One, two"}}

  an API key:
    script: [Hello.]
    server: {api_key: sesame}
    job: {call: send, prompt: Hi., api_key: sesame}
    expect: {reply: {text: Hello.}}

  # Partial values

  partial values:
    script: [*ada_text]
    job: {<<: *contact, call: stream}
    expect: {value: *ada, reply: {text: *ada_text}}
    partials: [[{name: A}, {name: Ad}, {name: Ada, age: 36, city: Ly}, *ada]]

  partial values of every kind:
    script: ['{"a": [-12.5, true, null, {"b": "x\"\n\\y"}, []], "c": {}, "d": "end"}']
    job: {call: stream, prompt: Anything., schema: {type: object}}
    expect: {value: &every_kind {a: [-12.5, true, null, {b: "x\"\n\\y"}, []], c: {}, d: end}}
    partials: [[{a: [-12.5, true, null, {b: x}]}, {a: [-12.5, true, null, {b: "x\"\n"}]}, *every_kind]]

  partial values start again after the server's retry:
    script: [*bob_text, *ada_text]
    job: {<<: *contact, call: stream, options: {stop: [Paris]}}
    expect: {value: *ada, reply: {text: *ada_text}}
    partials: [[{name: Bo}], [{name: Ad}, *ada]]

  partial values start again after the caller's check:
    script: [*child_text, *ada_text]
    job: {<<: *contact, call: stream, check: adult}
    expect: {value: *ada, reply: {text: *ada_text}}
    partials: [[{name: Ki}], [{name: Ad}, *ada]]
    prompt: [has just moved, *child_text, That was refused, must be an adult]

  # Text that is split inside a character

  text split inside characters:
    script: [*awkward]
    wire: split
    job: {call: stream, prompt: *awkward}
    expect: {reply: {text: *awkward}}
    prompt: [*awkward]

  a value split inside characters:
    script: ["{\"name\": \"\u0301é🦉\", \"age\": 36, \"city\": \"東京\"}"]
    wire: split
    job: {<<: *contact, call: stream}
    expect: {value: &owl {name: "\u0301é🦉", age: 36, city: 東京}}
    partials: [[{name: "\u0301é"}, *owl]]

  a value split inside escapes:
    script: ['"a\u00e9\ud83e\udd89b"']
    job: {call: stream, prompt: An owl., schema: {type: string}}
    expect: {value: aé🦉b}
    partials: [[a, aé, aé🦉, aé🦉b]]

  # Channels

  reasoning before a value:
    script: ["<think>\nShe is 36.\n</think>\n\n{\"name\": \"Ada\", \"age\": 36, \"city\": \"Lyon\"}"]
    server: {template: Qwen-Qwen3-0.6B}
    job: {<<: *contact, call: stream}
    expect: {value: *ada, reply: {channels: {reasoning: {has: She is 36.}}}}

  a channel of the caller's own:
    script: [<notes>Easy.</notes>Nine.]
    job: {call: stream, prompt: "4 + 5?", channels: [{name: notes, opener: <notes>, closer: </notes>}]}
    expect: {reply: {text: Nine., channels: {notes: Easy.}}}

  a retry voids the channels:
    script:
      - '<notes>Bob?</notes>{"name": "Bob", "age": 41, "city": "Paris"}'
      - '<notes>Ada.</notes>{"name": "Ada", "age": 36, "city": "Lyon"}'
    job: {<<: *contact, call: stream, channels: [{name: notes, opener: <notes>, closer: </notes>}], options: {stop: [Paris]}}
    expect: {value: *ada, reply: {channels: {notes: Ada.}}}

  # Tool calls

  tool calls and their results:
    script: [*both_ports, Brest.]
    job: {call: stream, prompt: "Where is the tide higher?", tools: [*tide], tool_results: [4 m, 3 m]}
    expect: {reply: {tool_calls: *both_calls, finish_reason: tool_calls}, then: {reply: {text: Brest., tool_calls: []}}}
    prompt: [The height of the tide, Where is, '"Brest"', '"Cork"', 4 m, 3 m]

  reasoning goes back with the calls:
    script:
      - "<think>\nAsk Brest.\n</think>\n\n<tool_call>\n{\"name\": \"tide\", \"arguments\": {\"port\": \"Brest\"}}\n</tool_call>"
      - "<think>\nDone.\n</think>\n\nHigh."
    server: {template: Qwen-Qwen3-0.6B}
    job: {call: send, prompt: "The tide?", tools: [*tide], tool_results: [4 m]}
    expect: {reply: {tool_calls: [{name: tide}]}, then: {reply: {text: High.}}}
    prompt: [Ask Brest., '"Brest"', 4 m]

  a tool that is chosen by name:
    script: [No call.]
    job: {call: send, prompt: "The tide?", tools: [*tide], options: {tool_choice: tide}}
    expect: {reply: {tool_calls: [{name: tide}], finish_reason: tool_calls}}

  a call that is cut off is left out:
    script: [*both_ports]
    job: {call: stream, prompt: "The tides?", tools: [*tide], options: {max_tokens: 128}}
    expect: {reply: {tool_calls: [{name: tide, arguments: {port: Brest}}], finish_reason: length}}

  # Retries and fallbacks

  a retry without a grammar:
    script: [I cannot say., 'Sorry: {"name": "Ada", "age": 36, "city": "Lyon"}']
    job: {<<: *contact, call: stream, options: {use_grammar: false}}
    expect: {value: *ada, reply: {text: *ada_text}}
    partials: [[], [*ada]]

  retries run out:
    script: [No., Still no., *ada_text]
    job: {<<: *contact, call: value, options: {use_grammar: false, max_retries: 1}}
    expect: {error: {kind: InvalidOutput, text: Still no.}}
    attempts: 2

  the caller's check and the server share the retries:
    script: [*bob_text, *child_text, *bob_text, *ada_text]
    job: {<<: *contact, call: stream, check: adult, options: {stop: [Paris], max_retries: 2}}
    expect: {error: {kind: InvalidOutput, text: {has: Bob}}}
    partials: [[{name: Bo}], [{name: Ki}], [{name: Bo}]]
    attempts: 3

  the caller's check with no retries:
    script: [*child_text, *ada_text]
    job: {<<: *contact, call: value, check: adult, options: {max_retries: 0}}
    expect: {error: {kind: InvalidOutput, message: {has: must be an adult}, text: *child_text}}
    attempts: 1

  the fallback prompt_only:
    script: [*bob_text, 'Here: {"name": "Ada", "age": 36, "city": "Lyon"}']
    job: {<<: *contact, call: value, options: {stop: [Paris], fallback: prompt_only}}
    expect: {value: *ada}

  the fallback raw:
    script: [I cannot say., *ada_text]
    job: {<<: *contact, call: send, options: {use_grammar: false, fallback: raw}}
    expect: {reply: {text: I cannot say., problem: {has: JSON}}, error: {kind: InvalidOutput, text: I cannot say.}}
    attempts: 1

  the fallback raw after the caller's check:
    script: [*child_text, *ada_text]
    job: {<<: *contact, call: send, check: adult, options: {fallback: raw}}
    expect: {reply: {text: *child_text, problem: {has: must be an adult}}, error: {kind: InvalidOutput}}
    attempts: 1

  # Errors

  an option that makes no sense:
    job: {call: send, prompt: Hi., options: {temperature: -1}}
    expect: {error: {kind: InvalidRequest, field: temperature, message: {has: temperature}}}

  several choices, of which only one would be seen:
    job: {call: send, prompt: Hi., options: {extra: {n: 2}}}
    expect: {error: {kind: InvalidRequest, field: n}}

  a value that would go on from the assistant's last message:
    script: ["36", "365"]
    job: {call: send, prompt: "How old?", schema: {type: integer}, tool_results: []}
    expect: {value: 36, then: {error: {kind: InvalidRequest, field: messages}}}
    attempts: 1

  a malformed schema:
    job: {call: value, prompt: Hi., schema: {type: object, properties: {age: {type: whole}}}}
    expect: {error: {kind: SchemaError, path: {has: /properties/age}}}

  a prompt that is too long:
    server: {context: 16}
    job: {call: stream, prompt: *long}
    expect: {error: {kind: ContextOverflow, message: {has: 16 tokens}}}

  a wrong API key:
    server: {api_key: sesame}
    job: {call: send, prompt: Hi., api_key: barley}
    expect: {error: {kind: Unauthorized, message: {has: key is wrong}}}

  a model that is not served:
    server: {models: [small, large]}
    job: {call: send, prompt: Hi., options: {model: medium}}
    expect: {error: {kind: ModelNotFound, message: {has: large}}}

  a full queue:
    server: {queue: 0}
    job: {call: send, prompt: Hi.}
    expect: {error: {kind: Busy, retry_after: 1}}

  a server that fails:
    job: {call: send, prompt: Hi.}
    expect: {error: {kind: ServerError, message: {has: no reply left}}}

  a server that fails inside a stream:
    script: [*bob_text]
    job: {<<: *contact, call: stream, options: {stop: [Paris]}}
    expect: {error: {kind: ServerError, message: {has: no reply left}}}
    partials: [[{name: Bo}], []]

  a proxy's error page:
    wire: gateway
    job: {call: send, prompt: Hi.}
    expect: {error: {kind: ServerError, message: {has: "502"}}}

  a web page at the base URL:
    wire: page
    job: {call: send, prompt: Hi.}
    expect: {error: {kind: ServerError}}

  a stream that breaks off:
    script: [*long]
    wire: cut
    job: {call: send, prompt: Count.}
    expect: {error: {kind: ConnectionFailed}}

  no server:
    wire: closed
    job: {call: send, prompt: Hi.}
    expect: {error: {kind: ConnectionFailed}}

  # Cancellation. The harness holds the model still, and sees that the server then gives it no more work.

  leaving a stream:
    script: [*long]
    job: {call: stream, prompt: Count., cancel: leave}
    expect: {cancelled: true}

  cancelling in the middle of a reply:
    script: [*long]
    server: {hold_after: 5, keep_alive: 0.2} # the JVM can hang up only when a byte arrives
    job: {call: stream, prompt: Count., cancel: signal}
    expect: {cancelled: true}

  cancelling before the first token:
    script: [*ada_text]
    server: {hold_after: 0}
    job: {<<: *contact, call: value, cancel: signal}
    expect: {cancelled: true}
