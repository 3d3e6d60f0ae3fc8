# `pre-commit install` enables these hooks. They run the tools that `make lint` installs in .venv.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: system
        types_or: [python, pyi]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types_or: [python, pyi]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^dtmrecon/
        pass_filenames: false
      - id: import-layers
        name: import layers
        entry: .venv/bin/lint-imports
        language: system
        files: ^dtmrecon/
        pass_filenames: false
