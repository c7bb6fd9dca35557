import runpy

import torch_bls

runpy.run_path("generate.py")["generate"]()

project = "torch_bls"
author = "The torch_bls developers"
copyright = author
release = torch_bls.__version__

extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.mathjax",
    "sphinx.ext.napoleon",
]
exclude_patterns = ["_build"]
html_theme = "furo"
html_static_path, html_css_files = ["_static"], ["tables.css"]
html_title = "torch_bls"
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
