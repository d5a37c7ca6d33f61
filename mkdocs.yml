site_name: ppo_mx
theme: readthedocs
strict: true
exclude_docs: "*.py"
validation:
  anchors: warn
  unrecognized_links: warn
nav:
  - index.md
  - Using it: [tutorial.md, recipes.md, watching.md, atari.md, ideas.md, envs.md, commands.md, python.md, scaling.md, migrating.md]
  - Looking things up: [settings.md, reference.md, algorithm.md, run-folder.md]
  - Figures: [results.md, speed.md]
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
