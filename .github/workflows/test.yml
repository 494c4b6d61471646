name: Test and publish

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: quarto-dev/quarto-actions/setup@v2
      - name: Test
        run: scripts/test
        env:
          NOISYREP_REQUIRE_TOOLS: "1"
          NOISYREP_DOWNLOADS: "1"
      - name: Build the site
        if: github.event_name == 'push'
        run: source .venv/bin/activate && scripts/docs
      - uses: actions/upload-pages-artifact@v3
        if: github.event_name == 'push'
        with:
          path: _docs

  publish:
    if: github.event_name == 'push'
    needs: test
    runs-on: ubuntu-latest
    concurrency: pages
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - id: deploy
        uses: actions/deploy-pages@v4
