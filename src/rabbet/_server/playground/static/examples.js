// Things to try. Each fills one editor, and offers a message to go with it.

export const EXAMPLES = [
  {
    editor: "schema",
    title: "Extract a record",
    message: "Ada Moreau, 36, is a cabinetmaker in Lyon. Her email is ada@example.com. She speaks French and Italian.",
    text: `{
  "type": "object",
  "properties": {
    "name": {"type": "string", "x-quote": true},
    "age": {"type": "integer"},
    "job": {"type": "string"},
    "city": {"type": "string"},
    "email": {"type": "string", "format": "email"},
    "languages": {
      "type": "array", "items": {"type": "string"}
    }
  },
  "required": [
    "name", "age", "job", "city", "email", "languages"
  ]
}`,
  },
  {
    editor: "schema",
    title: "Classify a review",
    message: "Classify this review: The chisel came blunt, and the handle split within a week.",
    text: `{
  "type": "object",
  "properties": {
    "summary": {"type": "string", "maxLength": 120},
    "tone": {"enum": ["positive", "mixed", "negative"]},
    "stars": {
      "type": "integer", "minimum": 1, "maximum": 5
    }
  },
  "required": ["summary", "tone", "stars"]
}`,
  },
  {
    editor: "schema",
    title: "Make a list",
    message: "Plan how to build a bookshelf.",
    text: `{
  "type": "array",
  "minItems": 3,
  "maxItems": 5,
  "items": {
    "type": "object",
    "properties": {
      "step": {"type": "string", "maxLength": 120},
      "minutes": {"type": "integer", "minimum": 1}
    },
    "required": ["step", "minutes"]
  }
}`,
  },
  {
    editor: "tools",
    title: "Call a tool",
    message: "What is the weather in Brest?",
    text: `[{
  "type": "function",
  "function": {
    "name": "get_weather",
    "description": "The weather in a city now.",
    "parameters": {
      "type": "object",
      "properties": {"city": {"type": "string"}},
      "required": ["city"]
    }
  }
}]`,
  },
];
