site_name: ppo_mx
theme: readthedocs
strict: true
exclude_docs: "*.py"
validation:
  anchors: warn
  unrecognized_links: warn
nav:
  - index.md
  - Guides:
      - guides/reproduce.md
      - guides/atari-game.md
      - guides/hyperparameters.md
      - guides/method.md
      - guides/own-env.md
      - guides/table-and-figure.md
      - guides/not-learning.md
      - migrating.md
  - Reference:
      - glossary.md
      - settings.md
      - commands.md
      - python.md
      - reference.md
      - envs.md
      - atari.md
      - ideas.md
      - watching.md
      - run-folder.md
      - scaling.md
      - algorithm.md
  - Measurements: [results.md, speed.md]
  - code.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_root_heading: true
            heading_level: 3
            members_order: source
            filters: ["!^_"]
