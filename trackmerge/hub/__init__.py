"""The process that ties the stages together: receive, journal, merge, budget, forward."""
