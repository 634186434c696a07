FROM debian:12
ENV LANGUAGE_OF_WORDS=en PATH=/opt/tools:$PATH
RUN useradd solver && install -d -o solver /app && install -D /usr/bin/wc /opt/tools/count-words
WORKDIR /app
COPY words.txt .
USER solver
