# Build from the repository's root:
#   docker build -f deploy/Dockerfile -t thinkroute .
# The image drives upstream engines, so it holds no torch and no weights. Configure it with
# THINKROUTE_* variables, or mount a TOML file and name it in THINKROUTE_CONFIG. It listens on every
# address, so it needs THINKROUTE_API_KEY, or THINKROUTE_NO_API_KEY=1 if something else guards it.
FROM python:3.11-slim AS build
WORKDIR /src
COPY pyproject.toml README.md ./
COPY public public
COPY schemas schemas
COPY actors actors
COPY router router
RUN python -m venv /opt/thinkroute && /opt/thinkroute/bin/pip install --no-cache-dir ".[server,redis,otel]"

FROM python:3.11-slim
# HF_HOME takes the tokenizer and chat template, and is all that the server writes.
RUN useradd --uid 10001 --create-home thinkroute && install -d -o thinkroute /cache
COPY --from=build /opt/thinkroute /opt/thinkroute
ENV PATH=/opt/thinkroute/bin:$PATH HF_HOME=/cache THINKROUTE_HOST=0.0.0.0 THINKROUTE_PORT=8000
# A number, because Kubernetes can't check runAsNonRoot against a name.
USER 10001
EXPOSE 8000
HEALTHCHECK --interval=10s --start-period=120s CMD ["python", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['THINKROUTE_PORT']), timeout=3); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
# The exec form makes the server itself receive SIGTERM.
ENTRYPOINT ["thinkroute"]
CMD ["serve"]
