ARG PACKAGES=packages

FROM template:base AS packages
USER root
COPY packages.txt /tmp/
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive xargs -a /tmp/packages.txt apt-get install -y --no-install-recommends \
 && apt-get clean

FROM $PACKAGES
COPY --chmod=755 start-chromium /usr/local/bin/
USER user
WORKDIR /home/user
