"""gatedffn on its defaults beside other model servers at their best, under wrk."""
