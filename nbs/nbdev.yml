project:
  output-dir: _docs

website:
  title: "noisyrep"
  site-url: "/"
  description: "Learn an accurate classifier from partly wrong labels, and find the wrong ones"
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown
