"""Every use that a build makes of torch's and Triton's private parts. Look here when a release breaks one.

Importing these modules changes nothing. Each patch lasts for one call or one `with` block.
`make test-torch` checks them against a release.
"""
