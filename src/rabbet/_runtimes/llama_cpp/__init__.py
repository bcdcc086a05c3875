"""The engine's `Runtime` on llama.cpp. Nothing else imports `llama_cpp`."""
