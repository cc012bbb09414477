"""The library of models: its measured figures, verified programs, and folders of them to serve.

The recipes lie in `compiler/frontend/zoo`, so that whatever reads a model can take `zoo:NAME`.
"""
