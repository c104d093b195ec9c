# `.venv/bin/pre-commit install` turns this on in a clone.
default_install_hook_types: [pre-commit, pre-merge-commit]
repos:
  - repo: local
    hooks:
      - id: capkit
        name: capkit
        entry: .venv/bin/capkit hook pre-commit
        language: system
        stages: [pre-commit, pre-merge-commit]
        always_run: true
        pass_filenames: false
