- id: linkcheck
  name: linkcheck
  description: Find dead links between the files of a repository.
  # Any change can break a link in another file, so the whole tree is checked.
  entry: .packaging/hook . --external ignore
  language: script
  pass_filenames: false
  always_run: true
