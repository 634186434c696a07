FROM debian:12 AS build
RUN touch /left-in-the-first-stage && printf '#!/bin/sh\necho "hello, $VISITOR"\n' >/greet && chmod +x /greet

FROM debian:12
ENV APP=/srv/app PATH=/opt/tools:$PATH
COPY --from=build /greet /opt/tools/
COPY . /context
RUN useradd solver && install -d -o solver $APP
WORKDIR $APP
USER solver
ENTRYPOINT ["/context/entrypoint.sh"]
