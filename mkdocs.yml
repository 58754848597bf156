site_name: tokengym
site_dir: build/site
use_directory_urls: false  # so that the site opens from the disk
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, {toc: {permalink: true}}]
hooks: [scripts/site_hooks.py]

nav:
  - Home: index.md
  - Guide:
      - guide/first-rollout.md
      - guide/tokens.md
      - guide/environment.md
      - guide/agent.md
      - guide/training-loop.md
      - guide/servers.md
      - vocabulary.md
  - How to: [evaluate.md, check-a-reward.md, repositories.md, images.md, objectives.md, reward-hacks.md, cluster.md]
  - Playing: [rollouts.md, agents.md, harnesses.md, sandbox.md, gateway.md, records.md, reports.md]
  - Environments:
      - environments.md
      - rewards.md
      - built-in-environments.md
      - math.md
      - code.md
      - other-environments.md
      - task-files.md
      - image-inputs.md
      - server.md
      - nemo-gym.md
  - Models: [exact-tokens.md, tool-formats.md, sampling.md, engines.md, weight-updates.md, local-engine.md, routers.md]
  - Training: [training.md, training-runs.md, recipes.md, own-loop.md, trainers.md]
  - The project: [evidence.md, templates.md, performance.md, architecture.md]
  - Reference: [reference/sdk.md, reference/environments.md, reference/servers.md, reference/train-config.md, reference/commands.md]
