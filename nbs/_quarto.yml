project:
  type: website
  output-dir: _docs

format:
  html:
    theme: cosmo
    toc: true
    html-math-method: mathml
    css: styles.css
    grid:
      body-width: 1000px

website:
  title: fastdiffusion
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating
    contents:
      - index.ipynb
      - section: Tutorials
        contents: tutorials/*
      - benchmarks.ipynb
      - formats.ipynb
      - contributing.ipynb
      - section: API
        contents: api/**
