"""What editors use: a language server, a debug adapter, a grammar and first projects."""
