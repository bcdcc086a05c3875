site_name: rabbet
site_description: Language models on your own machine, with JSON that fits its schema
site_dir: build/site
strict: true

theme:
  name: readthedocs
  highlightjs: false # It would load a script from another site. Pygments highlights the code instead.
  navigation_depth: 2
extra_css: [style.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            members_order: source
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            filters: ["!^_"]

nav:
  - Overview: index.md
  - getting-started.md
  - Guides:
      - guides/extract-records.md
      - guides/build-an-agent.md
      - guides/answer-from-documents.md
      - guides/use-mcp-servers.md
      - guides/serve-apps.md
      - guides/run-a-batch.md
      - guides/pdfs-to-spreadsheet.md
      - guides/evaluate.md
  - Library reference:
      - reference/api.md
      - reference/chats.md
      - reference/options.md
      - reference/streaming.md
      - reference/tools.md
      - reference/mcp.md
      - reference/reasoning.md
      - reference/documents.md
      - reference/images.md
      - reference/embeddings.md
      - reference/caching.md
      - reference/errors.md
      - reference/testing.md
  - Schema reference:
      - reference/structured-output.md
      - reference/json-schema.md
      - reference/python-types.md
      - reference/gbnf.md
  - Model reference:
      - reference/models.md
      - reference/importing.md
      - reference/adapters.md
      - reference/draft-models.md
      - reference/loading.md
      - reference/pools.md
      - reference/remote.md
      - reference/templates.md
      - reference/dialects.md
      - reference/tested-templates.md
  - Command reference:
      - reference/installing.md
      - reference/cli.md
      - reference/batch.md
      - reference/eval.md
  - Server reference:
      - reference/server.md
      - reference/responses.md
      - reference/messages.md
      - reference/deploying.md
      - reference/clients.md
      - reference/typescript.md
      - reference/kotlin.md
      - reference/swift.md
      - reference/playground.md
  - Limits and figures:
      - limits.md
      - benchmarks.md
  - Internals:
      - internals/index.md
      - internals/turn.md
      - internals/glossary.md
