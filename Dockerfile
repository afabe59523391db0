# The HTTP server, for bundles that are mounted at run time. See docs/deployment.md.
# This file is linted, but no image has been built from it.
FROM python:3.11-slim-trixie

# The versions are those of `make run`, so a bundle that it built finds the same torch here.
RUN --mount=type=bind,target=/source,rw \
    pip install --no-cache-dir --constraint /source/constraints.txt "/source[serve]" \
    && useradd --uid 10001 server

USER 10001
# /tmp is the only folder that it writes to.
ENV AIT_DIFFUSION_HOME=/tmp/ait-diffusion AIT_DIFFUSION_BUNDLE=/models/sd
EXPOSE 8080
# Set AIT_DIFFUSION_API_KEY, or each start makes a new key and prints it.
ENTRYPOINT ["ait-diffusion", "serve", "--server", "http", "--host", "0.0.0.0"]
