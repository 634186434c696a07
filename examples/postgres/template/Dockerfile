ARG PACKAGES=packages

FROM template:base AS packages
USER root
COPY packages.txt /tmp/
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive xargs -a /tmp/packages.txt apt-get install -y --no-install-recommends \
 && apt-get clean

FROM $PACKAGES
USER user
WORKDIR /home/user
ENV PATH=/usr/lib/postgresql/15/bin:$PATH PGDATA=/home/user/data PGHOST=/tmp PGDATABASE=postgres
RUN initdb --data-checksums --encoding UTF8 --no-locale --no-sync \
 && echo "unix_socket_directories = '/tmp'" >> data/postgresql.conf
