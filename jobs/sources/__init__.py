"""Where rows come from: files, folders, patterns, URLs and pipes."""
