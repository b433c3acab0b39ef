FROM debian:12
ENV GREETING=hello
WORKDIR /app
COPY name .
RUN chown 1234 /app && echo "$FROM_IMAGE" > seen-in-build
USER 1234
