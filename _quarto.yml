project:
  type: website

format:
  html:
    theme: default
    toc: true
    code-overflow: wrap
    grid:
      sidebar-width: 240px
      body-width: 1000px
      margin-width: 150px
    html-math-method: mathml  # needs no script from another site
    format-links: false

website:
  navbar:
    search: true
  sidebar:
    style: floating
    collapse-level: 1
    contents:
      - index.ipynb
      - section: Guide
        contents: guide/*.ipynb
      - section: Base
        contents: 0_base/*.ipynb
      - section: Theory
        contents: 1_theory/*.ipynb
      - section: Noise
        contents: 2_noise/*.ipynb
      - section: Data
        contents: 3_data/*.ipynb
      - section: Networks and encoders
        contents: 4_models/*.ipynb
      - section: Self-supervision
        contents: 5_ssl/*.ipynb
      - section: Training
        contents: 6_training/*.ipynb
      - section: The robust head
        contents: 7_heads/*.ipynb
      - section: Probes and annotators
        contents: 7_probes/*.ipynb
      - section: Commands and runs
        contents: 8_app/*.ipynb
      - section: Experiments
        contents: experiments/*.ipynb

metadata-files: [nbdev.yml]
