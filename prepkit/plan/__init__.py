"""From a job to a plan: pinned inputs, cut into named parts."""
