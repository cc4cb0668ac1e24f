"""`trackmerge serve`: the report of a running job, in the browser. It only reads journals."""
