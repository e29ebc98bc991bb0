FROM debian:12
WORKDIR /app
COPY notes.txt .
COPY notes.txt a.log
COPY notes.txt b.log
