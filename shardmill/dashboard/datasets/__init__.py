"""The sections of a dataset's page. All but `examiner` run in a child process."""
