"""`demo` tries clickmill without any data: it runs `synth`, and then `run` on the days it made."""
