"""One public function per command, with the command's option names. Shared steps are in `steps`."""
