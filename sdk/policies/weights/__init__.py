"""Changes the weights behind a policy while its episodes wait."""
