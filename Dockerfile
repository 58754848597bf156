# The resource server:
#   docker build -t tokengym .
#   docker run -p 8080:8080 -e TOKENGYM_TOKEN tokengym wordle helpdesk
# Without TOKENGYM_TOKEN it makes a token, and prints it.
FROM python:3.12-slim AS build
COPY . /source
RUN python -m venv /opt/tokengym \
    && /opt/tokengym/bin/pip install --no-cache-dir --constraint /source/constraints.txt "/source[redis]"

FROM python:3.12-slim
COPY --from=build /opt/tokengym /opt/tokengym
RUN useradd --uid 10001 --create-home tokengym
USER 10001
WORKDIR /home/tokengym
ENV PATH=/opt/tokengym/bin:$PATH TOKENGYM_HOST=0.0.0.0 TOKENGYM_PORT=8080
EXPOSE 8080
HEALTHCHECK --interval=15s --timeout=5s CMD ["python", "-c", "import os, urllib.request as r; r.urlopen('http://127.0.0.1:%s/health' % os.environ['TOKENGYM_PORT'])"]
ENTRYPOINT ["tokengym", "serve"]
