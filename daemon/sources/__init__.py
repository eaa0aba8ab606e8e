"""Where bytes come from: files, folders, globs, stdin and the journal. Logs are only ever read."""
