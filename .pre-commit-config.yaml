# The hooks run the tools in .venv, so their versions are those that `make lint` uses.
repos:
  - repo: local
    hooks:
      - id: ruff
        name: ruff
        entry: .venv/bin/ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^(mmsp|models|processors)/
        pass_filenames: false
      - id: imports
        name: import rules
        entry: .venv/bin/lint-imports
        language: system
        files: ^(mmsp|models|processors)/
        pass_filenames: false
