# From the repository's root: docker build -f examples/deploy/Dockerfile -t paddock:local .
# For cards, start from an image with Paddle's GPU or XPU build, and install ".[gpu]" or "." in place of ".[cpu]".
FROM python:3.11-bookworm AS build
COPY . /source
RUN python -m venv /opt/paddock && /opt/paddock/bin/pip install --no-cache-dir "/source[cpu,otlp,redis]"

FROM python:3.11-slim-bookworm
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 paddock
COPY --from=build /opt/paddock /opt/paddock
ENV PATH=/opt/paddock/bin:$PATH
USER 1000
WORKDIR /home/paddock
EXPOSE 8000 7000
ENTRYPOINT ["paddock"]
CMD ["serve", "HuggingFaceTB/SmolLM2-135M-Instruct", "--host", "0.0.0.0"]
