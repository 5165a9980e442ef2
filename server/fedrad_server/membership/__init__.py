"""Access control: the certificate authority, invitations and revocation."""
