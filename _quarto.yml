project:
  type: website

format:
  html:
    theme: default
    toc: true
    html-math-method: mathml  # needs no script from another site
    format-links: false

website:
  navbar:
    search: true
  sidebar:
    style: floating

metadata-files: [nbdev.yml, sidebar.yml]
