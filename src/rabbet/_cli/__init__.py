"""Arguments in, text out. Commands import what they need as they run, so that `--help` is instant."""
