"""The sections of a dataset's page. They are made in a child process, which `supervision` runs."""
