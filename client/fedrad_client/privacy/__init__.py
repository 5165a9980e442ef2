"""The controls on what leaves a site: policy, approvals, ledger, audit log and masking."""
