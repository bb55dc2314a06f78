"""The workbench (`vitscope serve`): a local web server that calls the public functions, and its page."""
