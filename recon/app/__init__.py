"""What users call: Python functions, commands, previews and the widget."""
